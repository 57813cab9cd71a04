import subprocess
import sys


def test_the_client_loads_none_of_the_generated_api_types():
    code = "import sys, gpupoold.kube.client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "kubernetes_asyncio.config" in modules
    assert not [name for name in modules if name.startswith("kubernetes_asyncio.client.models.")]
