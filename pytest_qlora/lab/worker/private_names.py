"""The private names of other libraries that workers use or patch. Any release of a library may remove one."""

import pkgutil
import sys

from pytest_qlora.core.versions import untried

NAMES = {
    "torch": """
        Tensor._base Tensor._version UntypedStorage._cdata _scaled_dot_product_attention_math library._scoped_library
        _C.DisableTorchFunctionSubclass _C.DispatchKey.AutocastCPU _C.DispatchKeySet _C._ExcludeDispatchKeyGuard
        _C._construct_storage_from_data_pointer _C._current_graph_task_id
        _C._dispatch_get_registrations_for_dispatch_key
        ops.aten.add.Tensor._schema ops.aten._grouped_mm ops.aten._local_scalar_dense ops.aten._log_softmax
        ops.aten._log_softmax_backward_data ops.aten._safe_softmax ops.aten._softmax ops.aten._softmax_backward_data
        ops.aten._unsafe_view
    """,
    "torch._dynamo.backends.debugging": "eager",
    "torch._inductor.compile_fx": "compile_fx",
    "torch.optim.optimizer": "_get_foreach_kernels_supported_devices",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    "torch.utils._pytree": "tree_leaves tree_map",
    "transformers": """
        PreTrainedConfig._attn_implementation PreTrainedModel._check_and_adjust_attn_implementation
        PreTrainedModel._from_config PreTrainedModel._supports_flash_attn PreTrainedModel._supports_sdpa
        Trainer._load_from_checkpoint Trainer._prepare_inputs
    """,
    "transformers.conversion_mapping": "get_model_conversion_mapping",
    "transformers.core_model_loading": "WeightConverter WeightRenaming rename_source_key",
    "transformers.modeling_flash_attention_utils": "_loaded_implementation _pad_input _unpad_input",
    "transformers.modeling_utils": "_get_resolved_checkpoint_files caching_allocator_warmup safe_open",
    "peft.peft_model": "safe_save_file",
    "peft.utils.integrations": "dequantize_module_weight get_bnb_param_type",
    "bitsandbytes._ops": "register_kernel",
    "bitsandbytes.autograd._functions": "MatMul8bitFp MatMul8bitLt",
    "bitsandbytes.cextension": "lib",
    "bitsandbytes.functional": "CUBLAS_Context _cuda_device_of name2qmap",
    "trl": "DPOTrainer._prepare_dataset",
    "trl.trainer.dpo_trainer": "hash_module",
    "trl.kernels": "chunked_logprob",
    "trl.trainer.utils": "_use_triton",
    "accelerate.state": "AcceleratorState._reset_state GradientState._reset_state",
    "accelerate.utils.memory": "get_torch_accelerator_backend",
}
"""By module, the names that must exist in it."""


def missing() -> list[str]:
    """List the names in NAMES that the installed libraries lack, each as `module:name`."""
    found = []
    for name in (f"{module}:{name}" for module, names in NAMES.items() for name in names.split()):
        try:
            pkgutil.resolve_name(name)
        except AttributeError:
            found.append(name)
        except ImportError:
            # A library that is deliberately kept out of this process is not reported.
            if sys.modules.get(name.partition(":")[0].partition(".")[0]):
                found.append(name)
    return found


def complaint() -> str | None:
    """Return a message about the missing names and the versions to install, or None if no name is missing."""
    return untried(names) if (names := missing()) else None
