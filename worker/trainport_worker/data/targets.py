"""The scale of a regression's target, and whether it is still that of `init_from`."""

from torch import Tensor

from trainport.metadata import TargetScale
from trainport_worker.data.context import Context

_MAX_SHIFT = 3
_MAX_STRETCH = 10


def fit_scale(targets: Tensor, context: Context) -> TargetScale:
    dataset, parent = context.spec.dataset, context.parent
    # Through NumPy, whose sums do not depend on the number of threads.
    values = targets.numpy()
    # A rating outside the scale that people rate on would be of no use.
    bounds = (values.min().item(), values.max().item()) if dataset.user else None
    scale = TargetScale(bounds=bounds)
    if dataset.scale_target is not False:
        scale = TargetScale(mean=values.mean(), std=values.std() or 1, bounds=bounds)
    if parent is None or parent.task != "regression" or context.has_new_target:
        return scale
    if not _suits(parent.target, scale):
        return scale
    if bounds and parent.target.bounds:
        both = [*bounds, *parent.target.bounds]
        bounds = min(both), max(both)
    return parent.target.model_copy(update={"bounds": bounds})


def _suits(inherited: TargetScale, own: TargetScale) -> bool:
    """Training would spend its epochs on getting from grams to kilograms."""
    is_near = abs(own.mean - inherited.mean) <= _MAX_SHIFT * max(own.std, inherited.std)
    return is_near and 1 / _MAX_STRETCH <= own.std / inherited.std <= _MAX_STRETCH
