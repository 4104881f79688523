"""The planner's patches and kernel models imitate library code. These tests fail when that code changes.

When one fails, read the library's change, update our imitation, check it with benchmarks/plan_accuracy.py, and put the
new digest here.
"""

import ast
import hashlib
import re
from importlib import metadata
from pathlib import Path

import pytest

from pytest_qlora.subjects.plan.worker.cuda import allocator

WORKER = Path(allocator.__file__).parents[1]

IMITATED = [
    ("patches/transformers.py", "transformers/modeling_utils.py:caching_allocator_warmup", "33f4791b"),
    ("patches/accelerate.py", "accelerate/utils/memory.py:clear_device_cache", "2091af19"),
    ("patches/accelerate.py", "accelerate/accelerator.py:Accelerator.__init__", "3e620d6e"),
    ("patches/torch.py", "peft/utils/other.py:prepare_model_for_kbit_training", "1f9c1fb7"),
    ("patches/trl.py", "trl/trainer/sft_config.py:SFTConfig.__post_init__", "61d47684"),
    ("patches/trl.py", "trl/kernels/chunked_logprob.py:_use_triton", "87a8b768"),
    ("patches/trl.py", "trl/kernels/chunked_logprob.py:_addmm_fp32", "a631ae84"),
    ("patches/trl.py", "trl/kernels/chunked_logprob.py:ChunkedLogProbFunction", "854c5494"),
    ("patches/bitsandbytes.py", "bitsandbytes/autograd/_functions.py:matmul", "abcdc307"),
    ("patches/bitsandbytes.py", "bitsandbytes/optim/optimizer.py:Optimizer8bit.get_state_buffer", "ef846e4c"),
    ("patches/bitsandbytes.py", "bitsandbytes/backends/cuda/ops.py:_gpu_dispatch_props", "0fcb705e"),
    ("cuda/attention.py", "transformers/integrations/sdpa_attention.py:use_gqa_in_sdpa", "dd362228"),
    ("patches/transformers.py", "transformers/modeling_flash_attention_utils.py:_lazy_imports", "eee44a83"),
    ("patches/trl.py", "trl/trainer/dpo_config.py:DPOConfig.__post_init__", "05a32385"),
    ("patches/liger.py", "liger_kernel/ops/fused_linear_cross_entropy.py:_can_use_mm_out", "4c9e1579"),
    ("patches/accelerate.py", "accelerate/accelerator.py:Accelerator.prepare_model", "808d1ddf"),
    (
        "../../../lab/worker/patches/trl.py",
        "trl/trainer/dpo_trainer.py:DataCollatorForPreference.torch_call",
        "0557d1fc",
    ),
    ("weightless_base.py", "transformers/core_model_loading.py:_materialize_copy", "e319fee7"),
]


def source(file):
    return Path(metadata.distribution(file.partition("/")[0]).locate_file(file)).read_text("utf-8")


def digest(reference):
    """Hash the names, constants and operators in a definition, so that comments and layout do not count."""
    file, _, path = reference.partition(":")
    node = ast.parse(source(file))
    for name in path.split("."):
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    words = [
        str(getattr(part, "id", None) or getattr(part, "attr", None) or getattr(part, "value", None))
        for part in ast.walk(node)
        if isinstance(part, ast.Name | ast.Attribute) or (isinstance(part, ast.Constant) and " " not in str(part.value))
    ]
    words += [type(part).__name__ for part in ast.walk(node) if isinstance(part, ast.cmpop | ast.boolop | ast.operator)]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]


@pytest.mark.parametrize(
    ("stand_in", "imitated", "known"), IMITATED, ids=[row[1].partition(":")[2] for row in IMITATED]
)
def test_imitated_code_is_unchanged(stand_in, imitated, known):
    assert digest(imitated) == known, f"{imitated} has changed; see {(WORKER / stand_in).resolve()}"


def test_torch_is_a_release_whose_kernels_were_compared():
    """Attention, dropout, reductions and cuBLAS workspaces are compiled code, so only the version can be checked."""
    assert metadata.version("torch").startswith(("2.11.", "2.13."))


def test_allocator_constants_match_torch():
    header = source("torch/include/c10/core/AllocatorConfig.h")
    constants = {name: int(value) for name, value in re.findall(r"size_t (k\w+) = (\d+);", header)}
    assert constants["kMinBlockSize"] == allocator.MIN_BLOCK
    assert constants["kSmallSize"] == allocator.SMALL_REQUEST
    assert constants["kSmallBuffer"] == allocator.SMALL_SEGMENT
    assert constants["kMinLargeAlloc"] == allocator.OWN_SEGMENT_FROM
    assert str(allocator.LARGE_SEGMENT) in header


@pytest.mark.parametrize(
    ("ours", "macro", "count"),
    [
        ("TO_FLOAT32", "AT_FORALL_FP32", 59),
        ("RESULT_IN_FLOAT32", "AT_FORALL_FP32_SET_OPT_DTYPE", 11),
        ("TO_HALF", "AT_FORALL_LOWER_PRECISION_FP", 33),
    ],
)
def test_autocast_lists_match_torch(ours, macro, count):
    body = re.search(rf"#define {macro}\(_\)(.*?)\n\n", source("torch/include/ATen/autocast_mode.h"), re.DOTALL)[1]
    theirs = {name.replace(", ", ".") for name in re.findall(r"_\(([\w, ]+)\)", body)}
    assignments = (
        node for node in ast.parse((WORKER / "cuda/autocast.py").read_text()).body if isinstance(node, ast.Assign)
    )
    listed = next(node.value for node in assignments if node.targets[0].id == ours)
    assert {part.value for part in ast.walk(listed) if isinstance(part, ast.Constant)} <= theirs
    assert len(theirs) == count
