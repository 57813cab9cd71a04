"""An OpenID Connect provider."""

import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa


class Issuer:
    UNUSABLE = (None, {"kty": "oct"}, {"kty": "RSA", "alg": "none"}, {"kty": "RSA", "n": None})

    def __init__(self):
        self.keys = {"first": rsa.generate_private_key(65537, 2048)}
        self.fetches = 0
        self.up = True

    async def handle(self, request):
        if not self.up:
            return web.Response(status=500)
        if request.path == "/.well-known/openid-configuration":
            return web.json_response({"issuer": self.url, "jwks_uri": f"{self.url}/keys"})
        self.fetches += 1
        return web.json_response({"keys": [*self.UNUSABLE, *map(self._published, self.keys)]})

    def _published(self, name):
        algorithm = jwt.get_algorithm_by_name(self._algorithm(self.keys[name]))
        return {**algorithm.to_jwk(self.keys[name].public_key(), as_dict=True), "kid": name}

    def _algorithm(self, key):
        return "RS256" if isinstance(key, rsa.RSAPrivateKey) else "ES256"

    def token(self, name="first", key=None, algorithm=None, **claims):
        key = self.keys[name] if key is None else key
        claims = {"iss": self.url, "aud": "gpupoold", "exp": time.time() + 3600, **claims}
        claims = {claim: value for claim, value in claims.items() if value is not None}
        return jwt.encode(claims, key or None, algorithm or self._algorithm(key), {"kid": name})
