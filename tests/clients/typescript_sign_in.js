// node typescript_sign_in.js URL [DOCUMENT_URL] signs in as ann, calls, refreshes and
// calls again. It prints both results, and the access tokens that it was given.
import {
  Client,
  StreamableHTTPClientTransport,
  UnauthorizedError,
} from "@modelcontextprotocol/client";

const [url, clientMetadataUrl] = process.argv.slice(2);
const redirectUrl = "https://client.example/callback"; // Never visited.
const cookies = new Map();
const kept = {};
const issued = [];

// Follows redirects as a browser does, but stops at the callback.
async function browse(target, form) {
  const response = await fetch(target, {
    redirect: "manual",
    headers: { Cookie: [...cookies.values()].join("; ") },
    ...(form && { method: "POST", body: new URLSearchParams(form) }),
  });

  for (const cookie of response.headers.getSetCookie()) {
    cookies.set(cookie.split("=")[0], cookie.split(";")[0]);
  }

  if (!response.headers.has("Location")) return [target, await response.text()];

  const next = new URL(response.headers.get("Location"), target);
  return next.origin === new URL(url).origin ? browse(next) : [next];
}

const authProvider = {
  redirectUrl,
  clientMetadataUrl,
  clientMetadata: { client_name: "TypeScript", redirect_uris: [redirectUrl] },
  clientInformation: () => kept.client,
  saveClientInformation: (client) => void (kept.client = client),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => void (kept.verifier = verifier),
  discoveryState: () => kept.discovery,
  saveDiscoveryState: (state) => void (kept.discovery = state),
  tokens: () => kept.tokens,
  saveTokens(tokens) {
    kept.tokens = tokens;
    issued.push(tokens.access_token);
  },
  async redirectToAuthorization(start) {
    if (kept.callback) throw new Error("The user was asked twice.");

    const [login] = await browse(start);
    const [consent, html] = await browse(login, { name: "ann" });
    const fields = [...html.matchAll(/<input [^>]*name="(\w+)" value="([^"]*)"/g)];
    const form = [...fields.map((each) => each.slice(1)), ["decision", "allow"]];
    [kept.callback] = await browse(consent, form);
  },
};

const transport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
const newClient = () => new Client({ name: "test", version: "0" });
const first = transport();

await newClient()
  .connect(first)
  .catch((error) => {
    if (!(error instanceof UnauthorizedError)) throw error;
  });
await first.finishAuth(kept.callback.searchParams);

const client = newClient();
await client.connect(transport());
const results = [await client.callTool({ name: "whoami" })];
kept.tokens.access_token = "expired";
results.push(await client.callTool({ name: "whoami" }));

await client.close();
console.log(JSON.stringify({ results, issued }));
