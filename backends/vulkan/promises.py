"""What a device is asked to promise beyond Vulkan 1.1: exact floats, and subgroups that stay whole."""

from __future__ import annotations

from typing import Any, NamedTuple

from .binding import vk
from .probe import SIZE_CONTROL, PhysicalDevice, SubgroupControl, mode_feature
from .spirv import FLOAT_CONTROLS, MAXIMAL_RECONVERGENCE, UNIFORM_CONTROL_FLOW, Mode

_NVIDIA = 0x10DE
_BEST_SIZE = 32  # the kernels treat a wider subgroup as several


class Subgroups(NamedTuple):
    """What one pipeline asks for."""

    size: int = 0  # any
    full: bool = False

    def stage_flags(self) -> int:
        return vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT * self.full

    def stage_chain(self) -> Any:
        if not self.size:
            return vk.ffi.NULL
        return vk.struct("PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=self.size)


class Promises(NamedTuple):
    modes: tuple[Mode, ...] = ()
    control: SubgroupControl = SubgroupControl()
    usual_size: int = 1

    @classmethod
    def without_features(cls, physical: PhysicalDevice) -> Promises:
        """Those that an extension gives by itself."""
        return cls(tuple(mode for mode in physical.modes if mode == FLOAT_CONTROLS))

    @classmethod
    def of(cls, physical: PhysicalDevice) -> Promises:
        if physical.vendor_id == _NVIDIA:  # always 32 lanes, and a compiler that any change may upset
            return cls.without_features(physical)
        implied = UNIFORM_CONTROL_FLOW if MAXIMAL_RECONVERGENCE in physical.modes else None
        modes = tuple(mode for mode in physical.modes if mode != implied)
        return cls(modes, physical.subgroup_control, physical.subgroup_size)

    @property
    def _controls_subgroups(self) -> bool:
        return bool(self.control.sizes or self.control.full)

    def extensions(self) -> list[str]:
        return [mode.extension for mode in self.modes] + [SIZE_CONTROL] * self._controls_subgroups

    def device_chain(self) -> Any:
        """The features to enable, for `VkDeviceCreateInfo.pNext`."""
        chain = vk.ffi.NULL
        if self._controls_subgroups:
            chain = vk.struct(
                "PhysicalDeviceSubgroupSizeControlFeatures",
                subgroupSizeControl=bool(self.control.sizes),
                computeFullSubgroups=self.control.full,
            )
        for mode in self.modes:
            if mode.feature:
                chain = mode_feature(mode, pNext=chain, shaderSubgroupUniformControlFlow=True)
        return chain

    def lets_subgroups_branch(self, physical: PhysicalDevice, workgroup_size: int) -> bool:
        """Whether up to 32 lanes that take a branch of their own still meet at each collective in it."""
        if physical.vendor_id == _NVIDIA or physical.kind == "software":  # seen to, with no promise
            return True
        whole = (self.subgroups(workgroup_size).size or self.usual_size) <= _BEST_SIZE
        return MAXIMAL_RECONVERGENCE in self.modes or (UNIFORM_CONTROL_FLOW in self.modes and whole)

    def subgroups(self, workgroup_size: int) -> Subgroups:
        """Vulkan bounds the subgroups of a chosen size, and full ones must divide the workgroup."""
        size = 0
        if self.control.sizes:
            least, most = self.control.sizes
            size = min(max(_BEST_SIZE, least), most)
            if workgroup_size > size * self.control.most_in_workgroup:
                size = 0
        return Subgroups(size, self.control.full and workgroup_size % (size or self.usual_size) == 0)
