"""A user's browser and an OAuth client, as far as a test needs them."""

import base64
import hashlib
from html.parser import HTMLParser
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.support.wire import headers_for, message

from .site import ORIGIN

#: Never visited. Tests read the code from the redirect.
CALLBACK = "https://client.example/callback"
VERIFIER = "v" * 43
CHALLENGE = (
    base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest())
    .decode()
    .rstrip("=")
)


class Page(HTMLParser):
    """A page's tags, and what its forms would send."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def all(self, tag, **wanted):
        return [a for t, a in self.tags if t == tag and wanted.items() <= a.items()]

    @property
    def action(self):
        return self.all("form")[0]["action"]

    @property
    def csrf_token(self):
        return self.all("input", name="csrf_token")[0]["value"]

    @property
    def ticked(self):
        return [a["value"] for a in self.all("input", name="scope") if "checked" in a]

    @property
    def connection_ids(self):
        return [a["value"] for a in self.all("button", name="revoke")]

    def consent(self, **changes):
        form = {
            "csrf_token": self.csrf_token,
            "scope": self.ticked,
            "decision": "allow",
        }
        return without_none(form | changes)


def without_none(values):
    return {key: value for key, value in values.items() if value is not None}


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


class Agent:
    """Sends requests to an app's public host, and keeps its cookies."""

    def __init__(self, app, origin=ORIGIN):
        self.app, self.origin = app, origin
        self.http = app.test_client()

    def open(self, method, url, **options):
        path = url.removeprefix(ORIGIN)
        return self.http.open(
            path, method=method, base_url=self.origin, buffered=True, **options
        )

    def get(self, url, **options):
        return self.open("GET", url, **options)

    def post(self, url, **options):
        return self.open("POST", url, **options)


class Browser(Agent):
    def log_in(self, name="ann", **form):
        self.post("/login", data={"name": name, **form})
        return self

    def decide(self, url, headers=None, **changes):
        """Open the consent page, and return the response to its form."""
        shown = self.get(url)
        assert shown.status_code == 200, shown.location or shown.text
        page = Page(shown.text)
        return self.post(page.action, data=page.consent(**changes), headers=headers)

    def connections(self):
        return Page(self.get("/mcp/connections").text)

    def submit(self, **form):
        """Post a form of the connections page."""
        form = {"csrf_token": self.connections().csrf_token} | form
        return self.post("/mcp/connections", data=without_none(form))


class Client(Agent):
    id = secret = None
    redirect_uri = CALLBACK

    def register(self, **changes):
        metadata = {
            "client_name": "Desk",
            "redirect_uris": [CALLBACK],
            "token_endpoint_auth_method": "none",
        }
        response = self.post(
            "/mcp/oauth/register", json=without_none(metadata | changes)
        )
        self.id = response.json.get("client_id")
        self.secret = response.json.get("client_secret")
        return response

    def url(self, **changes):
        """Return the authorization URL."""
        parameters = {
            "response_type": "code",
            "client_id": self.id,
            "redirect_uri": self.redirect_uri,
            "state": "s",
            "code_challenge": CHALLENGE,
            "code_challenge_method": "S256",
        }
        query = urlencode(without_none(parameters | changes), doseq=True)
        return f"/mcp/oauth/authorize?{query}"

    def code(self, browser, **changes):
        return query_of(browser.decide(self.url(**changes)).location)["code"]

    def exchange(self, code, **changes):
        form = {"grant_type": "authorization_code", "code": code}
        form |= {"code_verifier": VERIFIER, "redirect_uri": self.redirect_uri}
        return self.send("token", **form | changes)

    def refresh(self, tokens, **changes):
        form = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}
        return self.send("token", **form | changes)

    def send(self, endpoint, auth=None, **form):
        form = {"client_id": self.id, "client_secret": self.secret} | form
        return self.post(f"/mcp/oauth/{endpoint}", data=without_none(form), auth=auth)

    def connect(self, browser, **changes):
        """Go through the whole flow, and return the token response."""
        response = self.exchange(self.code(browser, **changes))
        assert response.status_code == 200, response.text
        return response.json

    def call(self, token, name="whoami", arguments=None):
        token = token["access_token"] if isinstance(token, dict) else token
        sent = message("tools/call", {"name": name, "arguments": arguments or {}})
        headers = headers_for(sent) | {"Authorization": f"Bearer {token}"}
        return self.post("/mcp", json=sent, headers=headers)

    def whoami(self, token):
        """Return what the app knows of a token, or ``None`` if it is refused."""
        if (response := self.call(token)).status_code == 401:
            return None

        return response.json["result"]["structuredContent"]


def error_of(response):
    return response.status_code, response.json["error"]


def connect_through_login(app, form, origin=ORIGIN):
    """Start as a visitor, and return the client and its tokens."""
    client, browser = Client(app, origin), Browser(app, origin)
    client.register()
    login = browser.get(browser.get(client.url(state="s" * 600)).location).location
    next_path = query_of(login)["next"]
    assert (
        next_path.startswith("/mcp/") and len(next_path) < 50 and "?" not in next_path
    )
    back = browser.post(login, data=form).location
    answer = query_of(browser.decide(browser.get(back).location).location)
    return client, client.exchange(answer["code"]).json
