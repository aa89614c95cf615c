"""The summary's `sites`: each site's figures for the finished model, by its name."""

from collections.abc import Sequence

from fedthorn.runs.formats import Record

SITES = "sites"
# In a site's entry: why it has no figures, why it has none of training alone, and whether asking
# it again could help.
MISSING, NO_BASELINE, UNANSWERED = "missing", "no_baseline", "unanswered"
TOO_FEW = "it holds back too few unrelated examples"
# A site does as well alone if its gain is surely no larger than this.
SMALL_GAIN = 0.05


def verdict(interval: Sequence[float] | None) -> str:
    """Given the interval of a site's gain."""
    if interval is None:
        return "unclear"
    low, high = interval
    if low > 0 or high < 0:
        return "gains" if low > 0 else "better-alone"
    return "as-well-alone" if high <= SMALL_GAIN else "unclear"


def without_site_figures(summary: Record) -> Record:
    """For when the model changes. The names stay."""
    return summary | {SITES: {site: {} for site in summary[SITES]}} if SITES in summary else summary


def lacks_baselines(summary: Record) -> bool:
    """Whether asking the sites to train alone could add to what the summary holds."""
    was_asked = summary.get("settings", {}).get("site-baselines")
    return not was_asked or any(UNANSWERED in entry for entry in summary.get(SITES, {}).values())
