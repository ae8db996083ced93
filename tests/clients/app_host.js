// An MCP Apps host for a browser, on the official AppBridge.
import { AppBridge, PostMessageTransport } from "@modelcontextprotocol/ext-apps/app-bridge";

// What a host enforces for a view that declares no CSP.
const DEFAULT_CSP =
  "default-src 'none'; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline';" +
  " img-src 'self' data:; media-src 'self' data:; connect-src 'none'";

// Resolves once the handshake is over. The test provides `callTool`.
window.mount = async ({ html, capabilities, hostContext }) => {
  const frame = document.body.appendChild(document.createElement("iframe"));
  frame.sandbox = "allow-scripts";
  frame.style = "display: block; width: 100%; border: 0";
  document.body.style.margin = 0;

  const bridge = new AppBridge(null, { name: "test", version: "1" }, capabilities, { hostContext });
  const initialized = new Promise((resolve) => (bridge.oninitialized = resolve));
  bridge.oncalltool = async (params) => {
    const { result, error } = await window.callTool(params);
    if (error) throw Object.assign(new Error(error.message), { code: error.code });
    return result;
  };
  bridge.onsizechange = ({ height }) => (frame.style.height = `${height}px`);
  window.bridge = bridge;

  await bridge.connect(new PostMessageTransport(frame.contentWindow, frame.contentWindow));
  const policy = `<meta http-equiv="Content-Security-Policy" content="${DEFAULT_CSP}">`;
  frame.srcdoc = html.replace(/<html.*?>/, (tag) => tag + policy);
  await initialized;
};
