"""Loads the API server's address, our credentials and our namespace."""

import os
from pathlib import Path

from gpupoold.api.names import DEFAULT_NAMESPACE
from gpupoold.kube.library import Configuration, config
from gpupoold.settings.errors import UserError
from gpupoold.settings.proxy import proxy_for

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def own_namespace() -> str:
    return _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else DEFAULT_NAMESPACE


class Credentials:
    """Stays with the context that was current at first, so no token goes to another cluster."""

    def __init__(self, kubeconfig: Path | None) -> None:
        self._in_cluster = not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ
        self._files = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
        self._context: str | None = None

    async def load(self) -> Configuration:
        """Reads the files, and runs any exec plugin, afresh at each call."""
        configuration = Configuration()
        try:
            if self._in_cluster:
                config.load_incluster_config(configuration, try_refresh_token=False)
            else:
                self._context = self._context or _current_context(self._files)
                await config.load_kube_config(
                    self._files, self._context, configuration, persist_config=False
                )
        except Exception as error:  # the loader raises whatever its parts do
            # A YAML error quotes the line it stopped at, which may hold a token.
            safe = isinstance(error, config.ConfigException | OSError)
            cause = str(error).partition("\n")[0].rstrip(".") if safe else "it is not a kubeconfig"
            source = "the pod's service account" if self._in_cluster else self._files
            raise UserError(
                f"cannot load credentials from {source}: {cause}; name a file with --kubeconfig"
            ) from None
        configuration.trust_env = False
        configuration.proxy = configuration.proxy or proxy_for(str(configuration.host))
        return configuration


def _current_context(files: str) -> str | None:
    """Takes it from the first file that has one, as kubectl does. The library takes the last."""
    read = config.kube_config.KubeConfigMerger(files).config_files.values()
    return next(filter(None, (each.get("current-context") for each in read)), None)
