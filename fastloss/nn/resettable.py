"""Initial values, for a module that may be built on the meta device and filled in later."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastloss import _compat


class Resettable(nn.Module):
    _awaits_values = False

    def _reset(self, name: str) -> None:
        """Give one of the module's own tensors its initial value, if it has one."""
        raise NotImplementedError

    def _own_tensors(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in (_compat.own_parameters(self) | _compat.own_buffers(self)).items()
            if tensor is not None
        }

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name in self._own_tensors():
            self._reset(name)
        self._note_meta()

    def _note_meta(self) -> None:
        """`from_pretrained` builds under the meta device, and then empties even what was put elsewhere."""
        tensors = self._own_tensors().values()
        self._awaits_values = torch.get_default_device().type == "meta" or any(t.is_meta for t in tensors)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._awaits_values = any(tensor.is_meta for tensor in self._own_tensors().values())

    @property
    def _is_hf_initialized(self) -> bool:
        """transformers asks this just before it initialises a module, and leaves those that it does not know as
        empty memory. So what its checkpoint lacked is filled in now, and a model's `_init_weights` still has the
        last word."""
        if self._awaits_values:
            with torch.no_grad():
                for name, tensor in self._own_tensors().items():
                    if not getattr(tensor, "_is_hf_initialized", False):
                        if tensor.is_floating_point():
                            tensor.fill_(math.nan)  # a learned option has lost its value, and must not pass for one
                        self._reset(name)
            self._note_meta()
        return vars(self).get("_hf_is_done", False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        self._hf_is_done = done
