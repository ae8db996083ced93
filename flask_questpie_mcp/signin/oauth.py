"""The authorization code grant, refresh and revocation, on Authlib.

This uses Authlib's core rather than its Flask integration, which reads the app's
``OAUTH2_*`` keys and refuses requests that a TLS proxy forwards over HTTP.

Authlib's versions differ in what they check, so what safety rests on is checked here:
that an error goes only to a registered redirect URI and quotes nothing of the request,
that every client uses PKCE, and that a token is revoked whatever its hint says.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hmac import compare_digest
from typing import Any

import msgspec
from authlib.common.urls import add_params_to_uri
from authlib.oauth2 import OAuth2Error, rfc6749
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from authlib.oauth2.rfc7009 import RevocationEndpoint
from authlib.oauth2.rfc7636 import CodeChallenge
from flask import Response, request
from werkzeug.datastructures import MultiDict

from ..auth.callers import Unauthenticated
from ..auth.tenants import here
from ..context import Principal
from ..db import tables
from ..server.endpoint import Endpoint
from ..store.memory import Rate
from . import clients, tokens
from .clients import AUTH_METHODS, OAuthClient, known_client
from .connections import begin, revoke
from .pages import canonical_resource, resource_of
from .tokens import identify, principal_of

_S256_CHALLENGE = re.compile(r"[A-Za-z0-9_-]{43}")
#: Each exchange adds two rows. Clients send bursts, but far fewer than this.
_EXCHANGE_RATES = [Rate(120, 60), Rate(2000, 86_400)]


class AuthorizationRefused(Exception):
    """An authorization request is invalid.

    :param location: Where to report that to the client. ``None`` if the redirect URI
        can't be trusted.
    """

    def __init__(self, description: str, location: str | None) -> None:
        super().__init__(description)
        self.location = location


class Authorization:
    """The current request's query, as a valid authorization request of a user."""

    def __init__(
        self, endpoint: Endpoint, client: OAuthClient, principal: Principal
    ) -> None:
        self._server = server = _Server(endpoint, request.args, client)
        self._principal = principal

        try:
            server.check_repeats()
            self._grant = server.get_consent_grant(end_user=principal)
        except OAuth2Error as error:
            location = server.handle_error_response(None, error).location
            description = error.get_error_description() or "The request is not valid."
            raise AuthorizationRefused(description, location) from None

        self.redirect_uri = str(self._grant.redirect_uri)

    def allow(self, scopes: Sequence[str]) -> str:
        """Issue a code, and return the URL that delivers it."""
        self._server.consented_scopes = scopes
        return self._respond(self._principal)

    def deny(self) -> str:
        return self._respond(None)

    def _respond(self, user: Principal | None) -> str:
        server, grant = self._server, self._grant
        return str(server.create_authorization_response(None, user, grant).location)


def token_response(endpoint: Endpoint) -> Response:
    return _respond(endpoint, _Server.create_token_response)


def revocation_response(endpoint: Endpoint) -> Response:
    return _respond(
        endpoint, lambda server: server.create_endpoint_response("revocation")
    )


def _respond(endpoint: Endpoint, respond: Callable[[_Server], Response]) -> Response:
    server = _Server(endpoint, request.form)

    try:
        server.check_repeats()
        return respond(server)
    except OAuth2Error as error:
        return server.handle_error_response(None, error)


@dataclass(frozen=True)
class _AuthlibClient(rfc6749.ClientMixin):
    client: OAuthClient

    def get_client_id(self) -> str:
        return self.client.id

    def get_default_redirect_uri(self) -> str | None:
        uris = self.client.redirect_uris
        return uris[0] if len(uris) == 1 else None

    def check_redirect_uri(self, redirect_uri: str) -> bool:
        registered = self.client.redirect_uris
        return any(clients.matches(redirect_uri, each) for each in registered)

    def check_client_secret(self, client_secret: str) -> bool:
        expected = self.client.secret_hash or ""
        return compare_digest(tables.digest(client_secret), expected)

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        # A secret may come by either method, whichever was registered.
        return (method == "none") == (self.client.secret_hash is None)

    def get_allowed_scope(self, scope: str | None) -> str:
        return ""

    def check_response_type(self, response_type: str) -> bool:
        return True

    def check_grant_type(self, grant_type: str) -> bool:
        return True


@dataclass(frozen=True)
class _Token(rfc6749.AuthorizationCodeMixin, rfc6749.TokenMixin):
    token: tokens.Token

    def check_client(self, client: _AuthlibClient) -> bool:
        return self.token.client_id == client.get_client_id()

    def get_redirect_uri(self) -> str | None:
        """OAuth 2.1 lets a token request leave it out, since PKCE binds the code."""
        return self.token.redirect_uri if request.form.get("redirect_uri") else None

    def get_scope(self) -> str:
        return self.token.scopes


class _IssuedTokens(dict[str, Any]):
    """A token response. Authlib logs it at DEBUG, so its ``repr`` has no tokens."""

    def __repr__(self) -> str:
        return "<tokens>"


class _Request(rfc6749.OAuth2Request):
    def __init__(self, parameters: MultiDict[str, str]) -> None:
        # Authlib only checks the URL's scheme. MCP_PUBLIC_URL has its own check.
        super().__init__(request.method, "https://localhost", headers=request.headers)
        # Authlib refuses scopes and hints that should be dropped, so it sees neither.
        self._parameters = {
            name: value
            for name, value in parameters.items()
            if value and name not in ("scope", "token_type_hint")
        }
        self.payload = BasicOAuth2Payload(self._parameters)

    @property
    def form(self) -> Mapping[str, str]:
        return self._parameters


class _Server(rfc6749.AuthorizationServer):
    """Serves one request.

    :param client: The client of an authorization request, which is already looked up.
    """

    consented_scopes: Sequence[str] = ()

    def __init__(
        self,
        endpoint: Endpoint,
        parameters: MultiDict[str, str],
        client: OAuthClient | None = None,
    ) -> None:
        super().__init__()
        self.endpoint = endpoint
        self.parameters = parameters
        self._client = client
        self.register_grant(_CodeGrant, [_RequiredS256()])
        self.register_grant(_RefreshGrant)
        self.register_endpoint(_Revocation(self))
        self.register_token_generator("default", self._generate_tokens)

    def check_repeats(self) -> None:
        for name, values in self.parameters.lists():
            if len(values) > 1 and name not in ("resource", "scope"):
                raise rfc6749.InvalidRequestError("A parameter is repeated.")

    def create_oauth2_request(self, request: Any) -> _Request:
        return _Request(self.parameters)

    def get_authorization_grant(self, request: Any) -> Any:
        payload = request.payload

        if (client := self.query_client(payload.client_id)) is None:
            raise rfc6749.InvalidClientError("The client is not known.")

        if payload.redirect_uri and not client.check_redirect_uri(payload.redirect_uri):
            raise rfc6749.InvalidRequestError(
                "Redirect URI is not supported by client."
            )

        if (kind := payload.response_type) != "code":
            raise OAuth2Error(
                "The 'response_type' must be 'code'.",
                error="unsupported_response_type" if kind else "invalid_request",
                redirect_uri=payload.redirect_uri or client.get_default_redirect_uri(),
            )

        return super().get_authorization_grant(request)

    def query_client(self, client_id: str) -> _AuthlibClient | None:
        client = self._client or known_client(self.endpoint, client_id)
        return _AuthlibClient(client) if client and client.id == client_id else None

    def find_token(self, token: str, *kinds: str) -> _Token | None:
        resource = resource_of(self.endpoint.settings)

        with begin(self.endpoint, tables.tokens, tables.connections) as database:
            found = tokens.find_token(database, resource, token)

        return _Token(found) if found and found.kind in kinds else None

    def check_resource(self) -> None:
        """Apply RFC 8707. A missing ``resource`` means this one."""
        for url in filter(None, self.parameters.getlist("resource")):
            if canonical_resource(url) != resource_of(here(self.endpoint.settings)):
                raise OAuth2Error(
                    "The 'resource' is not this server.", error="invalid_target"
                )

    def active_user(self, token: _Token) -> Principal:
        principal = principal_of(token.token)

        try:
            identity = identify(self.endpoint, principal, token.token)
        except Unauthenticated:
            raise rfc6749.InvalidGrantError("The user is no longer active.") from None

        # Or the app's hooks could send the client a cookie that logs the user in.
        identity.session.clear()
        return principal

    def _generate_tokens(self, scope: str, **others: Any) -> _IssuedTokens:
        granted = scope.split()
        asked = " ".join(self.parameters.getlist("scope")).split()
        return _IssuedTokens(
            token_type="Bearer",
            access_token=tokens.new_token(tokens.ACCESS),
            expires_in=tokens.ACCESS_LIFETIME // 1000,
            refresh_token=tokens.new_token(tokens.REFRESH),
            scope=" ".join([each for each in granted if each in asked] or granted),
        )

    def save_token(
        self,
        token: dict[str, Any],
        request: rfc6749.OAuth2Request[_AuthlibClient, Principal],
    ) -> None:
        self.check_resource()
        spent = (request.authorization_code or request.refresh_token).token
        bucket = f"sign-in:exchanges:{spent.connection_id}"

        # A thief must not escape revocation by using up the rate.
        if (
            not tokens.is_past_grace(self.endpoint, spent)
            and self.endpoint.store.throttle(bucket, _EXCHANGE_RATES) is not None
            and spent.kind == tokens.REFRESH
        ):
            # Not 'invalid_grant', which would make the client discard its tokens.
            raise OAuth2Error(
                "Too many refreshes.", status_code=429, error="temporarily_unavailable"
            )

        access, refresh = token["access_token"], token["refresh_token"]
        scopes = token["scope"].split()

        if not tokens.exchange(self.endpoint, spent, access, refresh, scopes):
            raise rfc6749.InvalidGrantError("The grant was already used, or revoked.")

    def handle_error_response(self, request: Any, error: OAuth2Error) -> Response:
        if isinstance(error, rfc6749.InvalidClientError):
            error.status_code = 401  # This makes a client register again.

        response: Response = super().handle_error_response(request, error)
        return response

    def handle_response(
        self, status: int | None, body: Any, headers: list[tuple[str, str]]
    ) -> Response:
        response = Response(msgspec.json.encode(body), status, headers)

        if response.location:  # RFC 9207
            issuer = [("iss", str(here(self.endpoint.settings).issuer))]
            response.location = add_params_to_uri(response.location, issuer)

        return response

    def send_signal(self, name: str, *args: Any, **kwargs: Any) -> None:
        pass


class _CodeGrant(rfc6749.AuthorizationCodeGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = list(AUTH_METHODS)
    server: _Server

    def validate_requested_scope(self) -> None:
        self.server.check_resource()

    def generate_authorization_code(self) -> str:
        return tokens.new_token(tokens.CODE)

    def save_authorization_code(
        self, code: str, request: rfc6749.OAuth2Request[_AuthlibClient, Principal]
    ) -> None:
        tokens.save_code(
            self.server.endpoint,
            code,
            principal=request.user,
            client=request.client.client,
            scopes=self.server.consented_scopes,
            code_challenge=request.payload.data["code_challenge"],
            redirect_uri=request.payload.redirect_uri,
        )

    def query_authorization_code(
        self, code: str, client: _AuthlibClient
    ) -> _Token | None:
        found = self.server.find_token(code, tokens.CODE)
        return found if found and found.check_client(client) else None

    def authenticate_user(self, authorization_code: _Token) -> Principal:
        return self.server.active_user(authorization_code)

    def delete_authorization_code(self, authorization_code: _Token) -> None:
        """Do nothing: ``save_token`` has spent it, in the same transaction."""


class _RefreshGrant(rfc6749.RefreshTokenGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = list(AUTH_METHODS)
    INCLUDE_NEW_REFRESH_TOKEN = True
    server: _Server

    def authenticate_refresh_token(self, refresh_token: str) -> _Token | None:
        return self.server.find_token(refresh_token, tokens.REFRESH)

    def authenticate_user(self, refresh_token: _Token) -> Principal:
        return self.server.active_user(refresh_token)

    def revoke_old_credential(self, refresh_token: _Token) -> None:
        """Do nothing: ``save_token`` has spent it, in the same transaction."""


class _Revocation(RevocationEndpoint):
    """Revoking either token ends the whole connection."""

    CLIENT_AUTH_METHODS = list(AUTH_METHODS)

    def __init__(self, server: _Server) -> None:
        super().__init__(server)
        self._server = server

    def query_token(self, token_string: str, token_type_hint: str) -> _Token | None:
        return self._server.find_token(token_string, tokens.ACCESS, tokens.REFRESH)

    def revoke_token(self, token: _Token, request: Any) -> None:
        with tables.as_tool_errors("busy"):
            revoke(self._server.endpoint, id=token.token.connection_id)


class _RequiredS256(CodeChallenge):
    """PKCE for every client. Authlib's exempts confidential ones, and allows plain."""

    def validate_code_challenge(self, grant: Any, redirect_uri: str) -> None:
        sent = grant.request.payload.data

        if "code_challenge" not in sent:
            raise rfc6749.InvalidRequestError("Missing 'code_challenge'")

        if sent.get("code_challenge_method") != "S256":
            raise rfc6749.InvalidRequestError("Unsupported 'code_challenge_method'")

        if not _S256_CHALLENGE.fullmatch(sent["code_challenge"]):
            raise rfc6749.InvalidRequestError("Invalid 'code_challenge'")

    def get_authorization_code_challenge(
        self, authorization_code: _Token
    ) -> str | None:
        return authorization_code.token.code_challenge

    def get_authorization_code_challenge_method(self, authorization_code: Any) -> str:
        return "S256"
