"""Real vLLM on the CPU, in the nearest thing to a borrower's container that needs no root."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress

import numpy as np
import psutil
from safetensors.numpy import save_file

from gpupoold.engines.vllm import VLLM
from gpupoold.sandbox.processes import ProcessGroup, exit_code
from gpupoold.sandbox.variables import command_line
from tests.contract.pod import ADAPTER, Pod
from tests.real_engine.vllm_install import HERE, VENV, install
from tests.support import eventually

ROOT = VENV.with_name("borrower")  # holds the container's /cache and /tmp, so weights come once
_START = 900  # seconds, with the downloads
_FOR_THE_CPU = "--enforce-eager --dtype=float32 --max-num-seqs=8"
_VARIABLES = {
    "PATH": os.pathsep.join((str(VENV / "bin"), os.defpath)),
    "PYTHONPATH": str(HERE / "plugin"),
    "PYTHONDONTWRITEBYTECODE": "",  # or every start would compile vLLM and PyTorch
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # or the first request for logprobs waits minutes for a compiler
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_UNSHARE = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
# Where the machine allows it the engine is process 1, which the kernel treats differently.
CONTAINED = subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


class VllmPod(Pod):
    def __init__(self, adapter=False, args=(), max_model_len=1024, **spec):
        install()
        for folder in ("cache", "tmp"):
            (ROOT / folder).mkdir(parents=True, exist_ok=True)
        adapters = ["--lora-modules", f"{ADAPTER}={_write_adapter()}"] if adapter else []
        args = [*adapters, *_FOR_THE_CPU.split(), f"--max-model-len={max_model_len}", *args]
        args += [] if "resources" in spec else ["--kv-cache-memory-bytes=256M"]
        super().__init__(args=args, **spec)
        self.env = {**os.environ, **{k: _mounted(v) for k, v in self.env.items()}, **_VARIABLES}
        self._group = ProcessGroup()
        self._log = self._group.folder / "engine.log"
        self._core = []

    def spawn(self):
        words = map(_mounted, command_line({"command": VLLM.command, **self.container}, self.ip))
        # A pod has a network of its own. Here the engine must keep to its own address.
        command = [*(_UNSHARE if CONTAINED else ()), *words, f"--host={self.ip}"]
        command = ["env", "--default-signal", *command]  # a shell's background jobs ignore SIGINT
        self._child = self._group.spawn(command, self._log, self.env)

    async def start(self):
        async def listens():
            if self._child.poll() is not None:
                raise RuntimeError(f"vLLM has exited:\n{self.log[-5000:]}")
            return await self.readiness_probe()

        self.spawn()
        await eventually(listens, 200, timeout=_START)
        assert await self.startup_probe() == (0, ""), self.log[-5000:]

    async def start_until(self, phase):
        """Until the server is in its "imports", or its child is "loading" the model."""

        def importing():
            with suppress(psutil.Error):
                return any("libtorch" in m.path for p in self.processes for m in p.memory_maps())

        self.spawn()
        reached = {"imports": importing, "loading": lambda: self.cores}[phase]
        await eventually(reached, timeout=_START)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def processes(self):
        """The container's first process comes first."""
        child = psutil.Process(self._child.pid)
        return [*(() if CONTAINED else [child]), *child.children(recursive=True)]

    @property
    def cores(self):
        """The processes that run the model."""
        return [each for each in self.processes if "EngineCor" in each.name()]

    async def execute(self, command):
        if CONTAINED:
            namespaces = ["--user", "--pid", "--mount", "--preserve-credentials"]
            command = ["nsenter", f"--target={self.processes[0].pid}", *namespaces, *command]
        return await super().execute(command)

    def hold(self):
        self._core = self.cores
        assert self._core
        for each in self._core:
            each.suspend()

    def release(self):
        for each in self._core:
            with suppress(psutil.NoSuchProcess):
                each.resume()

    crawl = release  # a CPU is slow enough

    def sigterm(self):
        with suppress(psutil.NoSuchProcess, IndexError):  # the hook may have ended it
            self.processes[0].send_signal(signal.SIGTERM)

    async def exited(self):
        return await exit_code(self._child)

    async def kill(self):
        self._group.close()


def _mounted(word):
    return (
        f"{ROOT}{word}" if re.match(r"/(cache|tmp)(/|$)", word) and str(ROOT) not in word else word
    )


def _write_adapter():
    """Random weights for one projection of SmolLM2, large enough to change what it says."""
    folder = ROOT / "adapter"
    folder.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    random, layer = np.random.default_rng(0), "base_model.model.model.layers.0.self_attn.v_proj"
    shapes = {f"{layer}.lora_A.weight": (8, 576), f"{layer}.lora_B.weight": (192, 8)}
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    return folder
