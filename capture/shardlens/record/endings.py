"""Says why a run ended: by the script's own fault, or at a limit of the simulation."""

from __future__ import annotations

import dis
import itertools
import re
import sys
import traceback
from types import CodeType, TracebackType

import torch

from shardlens.patching import resolution
from shardlens.patching.callers import TORCH_FOLDER, WORKER_FOLDER
from shardlens.patching.limit import SimulationLimit
from shardlens.record.local_ops import ON_MADE_UP
from shardlens.record.op_log import FAILED_OP
from shardlens.record.recorder import Recorder
from shardlens.record.stacks import NONE
from shardlens.record.values import fingerprint
from shardlens.script.steps import StepsDone
from shardlens.tensors.shape_only import is_large

_NEEDS_GPU = re.compile(
    r"not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|active drivers|CUDA driver|libcuda"
    r"|not linked with support for cuda|'CUDA' backend|must be (a |on )?CUDA|CUDA error"
    r"|Cannot access accelerator device|cannot be accessed from Triton|ATen_cuda",
    re.IGNORECASE,
)
_GPU_PACKAGES = re.compile(
    r"(triton|flash_attn\w*|apex|transformer_engine|xformers|deep_ep|deep_gemm|cupy|pynvml"
    r"|bitsandbytes|liger_kernel|cutlass|amp_C|fused_\w+_cuda|\w+_cuda|mamba_ssm|causal_conv1d"
    r"|grouped_gemm|megablocks|flashinfer|fbgemm_gpu|nvidia\w*|pycuda|cuda|quack|sageattention"
    r"|natten|tilelang|vllm|flash_mla|fla|transformer_engine\w*|nvshmem|nvtx|tensorrt\w*)\b"
)
_PLAIN_WORDS = ("cuda", "nvidia")
# The instructions at which the script's own errors go through the worker's code.
_PASSING_ON = ("CALL", "PRECALL", "RAISE", "RERAISE", "FOR_ITER")
_WRONG_CALL = re.compile(r"positional argument|unexpected keyword|multiple values")
# No number that a tensor holds can cause these.
_CERTAIN = (NameError, ImportError, SyntaxError)
# How far above a failing line a read of made-up floats is taken to have decided it.
_NEARBY_LINES = 5
_LONGEST_TEXT = 8000


class Endings:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._left_unbound: set[str] | None = None
        self._peers = recorder.simulation.peers
        self._read_integers = self._made_up_sizes = False
        self._integers: set[str] = set()
        self._reads: set[tuple[str, int]] = set()
        recorder.local_ops.on_read = self._note_read
        recorder.local_ops.on_made_up_size = self._note_sizes

    def note_shortcut(self, bound_late: set[str]) -> None:
        """A loop was left before its end."""
        self._left_unbound = bound_late

    def describe(self, error: BaseException | None) -> str:
        """Writes the facts of an ending, and returns its name."""
        if isinstance(error, SystemExit) and error.code in (0, None):
            error = self._early_exit(error)
        if error is None and (lack := self._missing_backward()):
            self._recorder.writer.fact("limit", message=lack.message, help=lack.help)
            return "stopped"
        if error is None:
            return "finished"
        error = _of_this_rank(error)
        frame = self._frame_of(error)
        limit = error if isinstance(error, SimulationLimit) else _as_limit(error)
        limit = limit or self._for_want_of_objects(error) or self._for_want_of_support(error)
        follows_made_up = not limit and self._follows_made_up(error)
        is_for_want_of_ranks = self._peers.missing or follows_made_up
        if is_for_want_of_ranks and (lacking := self._peers.lacking()):
            self._recorder.writer.fact("lacking", ranks=list(map(str, lacking)))
        if limit:
            fields = {"message": limit.message, "help": limit.help, "traceback": _format(error)}
            loops = {"loops": self._library_files(error)} if isinstance(limit, StepsDone) else {}
            place = {} if limit is error else self._library_frame(error)
            self._recorder.writer.fact("limit", frame=frame, **fields, **loops, **place)
            return "stopped"
        self._recorder.writer.fact(
            "exception",
            frame=frame,
            op=_failed_op(error),
            type=type(error).__name__,
            cause=type(_causes(error)[-1]).__name__,
            message=_message(error)[:_LONGEST_TEXT],
            traceback=_format(error),
            after_shortcut=self._follows_shortcut(error),
            after_made_up=follows_made_up,
            **self._library_frame(error),
        )
        return "raised"

    def _early_exit(self, exit: SystemExit) -> SimulationLimit | None:
        recorder = self._recorder
        if recorder.simulation.steps.is_inside_first():
            return SimulationLimit(
                "the script exited inside its first training step",
                "if it stops at a value of the loss, which is made up for a large model, give the "
                "target `args` with which it does not",
            ).with_traceback(exit.__traceback__)
        if recorder.simulation.rank() or recorder.contexts.has_computed():
            return None
        limit = SimulationLimit(
            "the script exited before it computed anything",
            "check the arguments, the environment and the world size that the target gives it",
        )
        return limit.with_traceback(exit.__traceback__)

    def _missing_backward(self) -> SimulationLimit | None:
        steps = self._recorder.simulation.steps
        has_trained = steps.done or steps.backward_passes or steps.has_other_gradients
        if has_trained or self._recorder.simulation.rank():
            return None
        if steps.updates:
            return SimulationLimit(
                "an optimizer stepped, but shardlens saw no backward pass",
                "if the gradients come from another thread or from native code, there is no way "
                "to check them yet",
            )
        if steps.is_inside_first():
            return SimulationLimit(
                "the script ended inside its first training step, before the backward pass",
                "give the target `args` with which it trains",
            )
        return None

    def _library_files(self, error: BaseException) -> list[str]:
        files = dict.fromkeys(code.co_filename for code, _ in _places(error.__traceback__))
        return list(filter(self._recorder.simulation.code.is_installed, files))

    def _library_frame(self, error: BaseException) -> dict[str, str]:
        """The innermost frame, unless it is the user's. A library says more than torch under it."""
        code = self._recorder.simulation.code
        frames = [(f.f_code, line) for f, line in traceback.walk_tb(error.__traceback__)]
        inner = list(
            itertools.takewhile(lambda f: not code.path_of(f[0].co_filename), frames[::-1])
        )
        installed = [f for f in inner if code.is_installed(f[0].co_filename)]
        for function, line in installed or ([] if isinstance(error, SystemExit) else inner[:1]):
            path = function.co_filename
            if path.endswith(".py") and not path.startswith(WORKER_FOLDER):
                folder = max((p for p in sys.path if path.startswith(f"{p}/")), key=len, default="")
                place = f"{path.removeprefix(f'{folder}/') if folder else path}:{line}"
                return {"raised_in": function.co_qualname, "raised_at": place}
        return {}

    def _note_read(self, tensor: torch.Tensor) -> None:
        recorder = self._recorder
        # DDP compares the ranks' parameter sizes and bucket orders, and tells the script nothing.
        if recorder.contexts.agent == "ddp":
            return
        numbers = "" if is_large(torch.int64, tensor.numel()) else fingerprint(tensor)
        recorder.writer.fact("made_up_read", op=recorder.writer.ops - 1, hash=numbers)
        if not tensor.is_floating_point() and tensor.dtype != torch.bool:
            self._read_integers = True
            # In a model, or several at once, they are a router's counts or a message's sizes.
            self._made_up_sizes |= tensor.numel() > 1 or recorder.contexts.module != NONE
            if tensor.numel() == 1:
                with torch._C._DisableTorchDispatch():
                    self._integers.add(str(int(tensor)))
        for frame, line in traceback.walk_stack(sys._getframe()):
            self._reads.add((frame.f_code.co_filename, line))
            if recorder.simulation.code.path_of(frame.f_code.co_filename):
                break

    def _note_sizes(self, results: list[torch.Tensor]) -> None:
        """A selection's own dimension is taken to be its first."""
        self._integers.update(str(result.shape[0]) for result in results if result.ndim)

    def _follows_shortcut(self, error: BaseException) -> bool:
        """Whether the iterations that were left out can have prevented the error."""
        if self._left_unbound is None:
            return False
        if isinstance(error, NameError):
            return not self._left_unbound.isdisjoint(re.findall(r"'(\w+)'", str(error))[:1])
        return not isinstance(error, _CERTAIN)

    def _follows_made_up(self, error: BaseException) -> bool:
        """Whether a made-up value can have caused the error."""
        peers = self._peers
        if isinstance(error, (*_CERTAIN, AttributeError, TypeError)):
            return False
        if self._made_up_sizes or peers.is_derailed:
            return True
        if not self._integers.isdisjoint(re.findall(r"-?\b\d+\b", str(error))):
            return True
        if _failed_op(error) != NONE:
            return getattr(error, ON_MADE_UP, False)
        places = [
            (f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)
        ]
        by_torch = places[-1][0].startswith(TORCH_FOLDER)
        if (self._read_integers or peers.guessed_objects) and not by_torch:
            return True
        own = [place for place in places if self._recorder.simulation.code.path_of(place[0])]
        lines = [(file, line - up) for file, line in own[-1:] for up in range(_NEARBY_LINES)]
        return not self._reads.isdisjoint(lines)

    def _for_want_of_objects(self, error: BaseException) -> SimulationLimit | None:
        if not self._peers.missing or isinstance(error, _CERTAIN):
            return None
        return SimulationLimit(
            f"the script needs what `{self._peers.missing}` brings from a rank that does not run, "
            f"or that did not get this far ({_headline(error)})",
            "give the target `args` with which the script leaves this out",
        )

    def _for_want_of_support(self, error: BaseException) -> SimulationLimit | None:
        """Unless an op failed, torch's own complaint may be about what could not be simulated."""
        missing = [loss.feature.name for loss in resolution.losses()]
        by_torch = _places(error.__traceback__)[-1][0].co_filename.startswith(TORCH_FOLDER)
        if not missing or not by_torch or _failed_op(error) != NONE:
            return None
        return SimulationLimit(
            f"torch {torch.__version__} raised {_headline(error)}, which may be because "
            f"shardlens cannot simulate {' or '.join(missing)} on it",
            "use a newer shardlens, or a release of torch that it was tested with",
        )

    def _frame_of(self, error: BaseException) -> int:
        stacks, code = self._recorder.stacks, self._recorder.simulation.code
        frame = stacks.chain(_places(error.__traceback__))
        path = isinstance(error, SyntaxError) and error.filename and code.path_of(error.filename)
        if isinstance(error, SyntaxError) and path:
            return stacks.frame(stacks.line(path, error.lineno or 1), "<module>", frame)
        return frame


def _of_this_rank(error: BaseException) -> BaseException:
    """A `CheckpointException` only lists the ranks that failed, and holds their errors."""
    failures = getattr(error, "failures", None)
    if type(error).__name__ != "CheckpointException" or not failures:
        return error
    return next(iter(failures.values()))[0].with_traceback(error.__traceback__)


def _places(link: TracebackType | None) -> list[tuple[CodeType, int]]:
    places = []
    while link:
        places.append((link.tb_frame.f_code, link.tb_lasti))
        link = link.tb_next
    return places


def _lacks_gpu_package(error: BaseException) -> bool:
    """Libraries also raise an `ImportError` of their own words, and a substitute lacks much."""
    if isinstance(error, AttributeError):
        return hasattr(error.obj, "__substitute__")
    if not isinstance(error, ImportError):
        return False
    words = [error.name] if error.name else re.findall(r"[\w-]+", str(error).lower())
    known = (word.replace("-", "_") for word in words if error.name or word not in _PLAIN_WORDS)
    return any(map(_GPU_PACKAGES.match, known))


def _causes(error: BaseException, implicit: bool = False) -> list[BaseException]:
    chain = [error]
    while (
        cause := chain[-1].__cause__ or (implicit and chain[-1].__context__)
    ) and cause not in chain:
        chain.append(cause)
    return chain


def _failed_op(error: BaseException) -> int:
    return next((getattr(e, FAILED_OP) for e in _causes(error) if hasattr(e, FAILED_OP)), NONE)


def _message(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        status = error.code
        return f"the script exited with status {status}" if isinstance(status, int) else str(status)
    if isinstance(error, SyntaxError):
        return error.msg
    text, cause = str(error), _causes(error)[-1]
    if str(cause).strip().partition("\n")[0] in text:
        return text
    # Pipeline stages, among others, raise an error of their own that says only where.
    first, *rest = text.strip().split("\n")
    return "\n".join([first, f"caused by {_headline(cause)}", *rest])


def _format(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [f for f in described.stack if not f.filename.startswith(WORKER_FOLDER)]
    return "".join(described.format())[-_LONGEST_TEXT:]


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]


def is_own_fault(error: BaseException, passing_on: tuple[str, ...] = _PASSING_ON) -> bool:
    """Whether the worker's code broke, rather than something that it called for the script."""
    places = _places(_causes(error)[-1].__traceback__)
    if not places or not places[-1][0].co_filename.startswith(WORKER_FOLDER):
        return False
    code, offset = places[-1]
    passed = (i.opname for i in dis.get_instructions(code) if i.offset <= offset)
    if not [*passed][-1].startswith(passing_on):
        return True
    # A patch that does not take the arguments with which torch calls the real thing.
    outside = [c.co_filename for c, _ in places if not c.co_filename.startswith(WORKER_FOLDER)]
    by_torch = bool(outside) and outside[-1].startswith(TORCH_FOLDER)
    return by_torch and isinstance(error, TypeError) and bool(_WRONG_CALL.search(str(error)))


def _as_limit(error: BaseException) -> SimulationLimit | None:
    text = _headline(error)
    if any(map(_lacks_gpu_package, _causes(error, implicit=isinstance(error, ImportError)))):
        return SimulationLimit(
            f"the script imports a package for GPUs that cannot be imported here ({text})",
            "install it, or select another code path with the target's `args`",
        )
    if isinstance(error, MemoryError) or "can't allocate memory" in text:
        return SimulationLimit(
            f"the simulation ran out of memory ({text})", "give the target smaller data"
        )
    if is_own_fault(error):
        return SimulationLimit(
            f"shardlens failed to simulate this on torch {torch.__version__} ({text})",
            "this is a fault of shardlens and not of the script; a newer release may mend it",
        )
    if _NEEDS_GPU.search(text):
        return SimulationLimit(
            f"this needs a real GPU ({text})",
            "wrap the kernel in `torch.library.custom_op` with a fake kernel, or select another "
            "code path with the target's `args`",
        )
    return None
