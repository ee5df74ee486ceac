"""Turn text, chats or token ids into a correct, reproducible calibration set."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from calib_data.building import build as build
    from calib_data.calibration_set import CalibrationSet as CalibrationSet
    from calib_data.options import Options as Options
    from calib_data.options import Source as Source
    from calib_data.preparing import conversations as conversations
    from calib_data.preparing import prepare as prepare
    from calib_data.statistics import Stats as Stats
    from calib_data.statistics import stats as stats

_EXPORTS = {
    "CalibrationSet": "calibration_set",
    "Options": "options",
    "Source": "options",
    "Stats": "statistics",
    "build": "building",
    "conversations": "preparing",
    "prepare": "preparing",
    "stats": "statistics",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
