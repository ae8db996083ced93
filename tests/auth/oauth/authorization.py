"""An Authlib authorization server: registration, the code grant, and PKCE."""

from dataclasses import dataclass

from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.oauth2.rfc6749 import AuthorizationCodeMixin, ClientMixin, grants
from authlib.oauth2.rfc7591 import ClientRegistrationEndpoint
from authlib.oauth2.rfc7636 import CodeChallenge
from flask import request


@dataclass
class Client(ClientMixin):
    id: str
    redirect_uris: list

    def get_client_id(self):
        return self.id

    def get_allowed_scope(self, scope):
        return scope or ""

    def check_redirect_uri(self, redirect_uri):
        return redirect_uri in self.redirect_uris

    def check_endpoint_auth_method(self, method, endpoint):
        return method == "none"

    def check_response_type(self, response_type):
        return response_type == "code"

    def check_grant_type(self, grant_type):
        return grant_type == "authorization_code"


@dataclass
class Code(AuthorizationCodeMixin):
    value: str
    client_id: str
    redirect_uri: str
    scope: str
    resource: str
    code_challenge: str
    code_challenge_method: str

    def get_redirect_uri(self):
        return self.redirect_uri

    def get_scope(self):
        return self.scope


def add_authorization_server(issuer, consent):
    """Let clients sign in as ``ann``, who grants the scopes that ``consent`` gives.

    Gives the list of the codes that have been exchanged for tokens.
    """
    clients, codes, exchanged = {}, {}, []

    class Grant(grants.AuthorizationCodeGrant):
        TOKEN_ENDPOINT_AUTH_METHODS = ["none"]

        def save_authorization_code(self, code, _):
            asked = request.args
            codes[code] = Code(
                code,
                asked["client_id"],
                asked["redirect_uri"],
                " ".join(consent(asked["scope"].split())),
                asked["resource"],
                asked["code_challenge"],
                asked["code_challenge_method"],
            )

        def query_authorization_code(self, code, client):
            found = codes.get(code)
            return found if found and found.client_id == client.id else None

        def delete_authorization_code(self, authorization_code):
            codes.pop(authorization_code.value, None)
            exchanged.append(authorization_code)

        def authenticate_user(self, authorization_code):
            return "ann"

    class Registration(ClientRegistrationEndpoint):
        def authenticate_token(self, request):
            return True

        def get_server_metadata(self):
            return issuer.metadata

        def save_client(self, client_info, client_metadata, request):
            id = client_info["client_id"]
            clients[id] = Client(id, client_metadata["redirect_uris"])
            return clients[id]

    def make_token(grant_type, client, user=None, scope=None, *args, **kwargs):
        resource = request.form["resource"]
        token = issuer.token(sub=user, aud=resource, scope=scope, client_id=client.id)
        return {"token_type": "Bearer", "access_token": token, "scope": scope}

    server = AuthorizationServer(issuer.app, clients.get, lambda token, request: None)
    server.register_grant(Grant, [CodeChallenge()])
    server.register_endpoint(Registration)
    server.register_token_generator("default", make_token)

    @issuer.app.post("/register")
    def register():
        return server.create_endpoint_response(Registration.ENDPOINT_NAME)

    @issuer.app.get("/authorize")
    def authorize():
        grant = server.get_consent_grant(end_user="ann")
        return server.create_authorization_response(grant_user="ann", grant=grant)

    @issuer.app.post("/token")
    def token():
        return server.create_token_response()

    issuer.metadata = {
        "registration_endpoint": f"{issuer.origin}/register",
        "authorization_endpoint": f"{issuer.origin}/authorize",
        "token_endpoint": f"{issuer.origin}/token",
        "response_types_supported": ["code"],
        "token_endpoint_auth_methods_supported": ["none"],
        "code_challenge_methods_supported": ["S256"],
    }
    return exchanged
