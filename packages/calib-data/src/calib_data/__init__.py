"""Turn text, chats or token ids into a correct, reproducible calibration set."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from calib_data.commands.preparing import conversations as conversations
    from calib_data.commands.preparing import prepare as prepare
    from calib_data.commands.publishing import build as build
    from calib_data.commands.statistics import Stats as Stats
    from calib_data.commands.statistics import stats as stats
    from calib_data.options import Options as Options
    from calib_data.options import Source as Source
    from calib_data.rows.calibration_set import CalibrationSet as CalibrationSet

__all__, __getattr__ = lazy_exports(__name__)
