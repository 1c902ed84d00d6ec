"""Inference of the one date format that fits a column. Every function takes the column's distinct values."""

import re

import numpy as np
import pandas as pd

from hf_ts.errors import InputError, format_option

MONTH_NAME_PATTERN = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY_PATTERN = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +"
TIME_OF_DAY_PATTERN = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)?"
DATE_PATTERN = re.compile(
    rf"(?:{_WEEKDAY_PATTERN})?(?:\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}|\d{{4}}[-/]\d\d?|\d\d?[-/]\d{{4}}|\d{{4}}年.*"
    rf"|\d{{4}}[- ]?[qwm]\d\d?|q\d[-/ ]?\d{{4}}|\d{{8}}(?=[ t]\d)"
    rf"|(?:\d{{1,4}}(?:st|nd|rd|th)?\.?[-/ ]?)?{MONTH_NAME_PATTERN}[-/ ]?\d[-/,\dstndrh ]*?)(?:[ t,_]+\d.*)?",
    re.IGNORECASE,
)
MIN_YEAR, MAX_YEAR = 1700, 2200

# These apply after `_NORMALIZATIONS` has replaced every separator with a hyphen.
_DAY_FORMATS = (
    *("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d", "%Y-%m", "%m-%Y", "%Y%m%d"),
    *("%d-%b-%Y", "%b-%d-%Y", "%Y-%b-%d", "%d-%b-%y", "%b-%d-%y", "%b-%Y", "%Y-%b", "%b-%y"),
)
_NORMALIZATIONS = (
    (f"^{_WEEKDAY_PATTERN}", ""),
    (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
    (r"([a-z]{3})[a-z]*", r"-\1-"),
    (r"^q(\d)\W*(\d{4})$", r"\2q\1"),
    *((rf"\W*q{quarter + 1}$", f"-{3 * quarter + 1}") for quarter in range(4)),
    (r"^(\d{4})\W*m(\d+)$", r"\1-\2"),
    (r"[-/., 年月日]+", "-"),
    (r"^-|-$", ""),
)
# For each week numbering, the first weekday (Monday is 0) and the day of the year that week 1 contains.
_WEEK_SYSTEMS = {
    "ISO weeks": (0, 4),
    "epidemiological weeks": (6, 4),
    "weeks from the first Sunday": (6, 7),
    "weeks from the first Monday": (0, 7),
    "Sunday weeks from January 1": (6, 1),
    "Monday weeks from January 1": (0, 1),
}
_PACKED_FORMATS = {6: "%Y%m", 7: "%Y%j", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# The smallest value of each unit. Each range covers the years 1973 to 2255.
_EPOCH_UNITS = {"s": 1e8, "ms": 1e11, "us": 1e14, "ns": 1e17}
_SERIAL_DAY_RANGE = (10_000, 80_000)
_MAX_TWO_DIGIT_YEAR = 2045

type DatesByFormat = dict[str, pd.DatetimeIndex]


def parse_date_texts(texts: pd.Index, date_format: str | None, preferred_format: str | None = None) -> DatesByFormat:
    """Parse `texts` with `date_format`, or with each format that fits best.

    Args:
        texts: Distinct strings.
        date_format: A `strftime` pattern, or None to infer it.
        preferred_format: The format that is selected if it is among those that fit.

    Returns:
        The dates under each format, with NaT for a text that does not match. Several entries mean ambiguity.
    """
    texts = texts.str.strip()
    if date_format:
        try:
            return {date_format: _parse_with_format(texts, date_format)}
        except (ValueError, re.error) as error:
            raise InputError(
                f"{format_option('date_format')} is {date_format!r}, which is not a pattern such as '%d/%m/%Y': {error}"
            ) from error
    if (is_week := texts.str.fullmatch(r"\d{4}\W*[wW]\d\d?")).mean() > 0.5:
        fields = texts.where(is_week).str.extract(r"(\d{4})\D+(\d+)").to_numpy(np.float64)
        return parse_week_numbers(fields[:, 0], fields[:, 1], preferred_format)
    if texts.str.match(r"\d{4}\D").all() and not (dates := _parse_with_format(texts, "ISO8601")).hasnans:
        return {"ISO8601": dates}

    texts = texts.str.normalize("NFKC").str.lower()
    day_codes, day_texts = pd.factorize(texts.str.replace(r"[ t,_]+\d{1,2}:\d\d.*$", "", regex=True))
    time_texts = texts.str.replace(r"^.*?(?:[ t,_]+(\d{1,2}:\d\d.*))?$", r"\1", regex=True)
    separator = next((mark for mark in "/." if mark in day_texts[0]), "-")
    candidates = {name.replace("-", separator): days for name, days in _parse_days(day_texts).items()}
    if preferred_format in candidates:
        candidates = {preferred_format: candidates[preferred_format]}
    return {name: _add_times_of_day(days[day_codes], time_texts) for name, days in candidates.items()}


def parse_week_numbers(years: np.ndarray, weeks: np.ndarray, preferred_system: str | None = None) -> DatesByFormat:
    """Return the first day of each week, keyed by the name of the week numbering; NaT for an invalid week.

    The numbering is `preferred_system` or ISO if all weeks are valid in it, and otherwise the one in which most
    weeks are valid and consecutive.
    """
    is_valid = (years >= MIN_YEAR) & (years <= MAX_YEAR) & (weeks >= 1) & (weeks <= 53)
    years, weeks = (np.where(is_valid, field, 1).astype(np.int64) for field in (years - 1970, weeks))
    candidates = {}
    for name, (first_weekday, anchor_day) in _WEEK_SYSTEMS.items():
        anchors = np.stack([years, years + 1]).astype("datetime64[Y]").astype("datetime64[D]").astype(np.int64)
        anchors += anchor_day - 1
        year_starts, year_ends = anchors - (anchors + 3 - first_weekday) % 7
        days = year_starts + 7 * (weeks - 1)
        candidates[name] = pd.DatetimeIndex(days.astype("datetime64[D]")).where(is_valid & (days < year_ends))
    for system in (preferred_system, "ISO weeks"):
        if system in candidates and candidates[system].notna().sum() == is_valid.sum():
            return {system: candidates[system]}
    best = max(candidates, key=lambda name: (candidates[name].notna().sum(), _compute_density(candidates[name])))
    return {best: candidates[best]}


def parse_packed_dates(
    numbers: np.ndarray, prefer_weeks: bool = False, preferred_format: str | None = None
) -> DatesByFormat:
    """Parse numbers such as 20240131, or return no entry unless all are valid dates.

    Six digits are `YYYYWW` if `prefer_weeks` or a week numbering is preferred, or if they are not all `YYYYMM`.
    """
    digit_count = len(f"{numbers.max():.0f}")
    if digit_count not in _PACKED_FORMATS or (numbers % 1).any():
        return {}
    years, remainders = np.divmod(numbers, 10 ** (digit_count - 4))
    if years.min() < 1800 or years.max() > MAX_YEAR:
        return {}
    if digit_count == 6 and (prefer_weeks or preferred_format in _WEEK_SYSTEMS or remainders.max() > 12):
        candidates = parse_week_numbers(years, remainders, preferred_format)
    else:
        date_format, texts = _PACKED_FORMATS[digit_count], numbers.astype(np.int64).astype(str)
        candidates = {date_format: pd.to_datetime(texts, format=date_format, errors="coerce")}
    return {name: dates for name, dates in candidates.items() if not dates.hasnans}


def parse_epoch_dates(numbers: np.ndarray) -> pd.DatetimeIndex | None:
    """Parse Unix times in seconds to nanoseconds, or return None if `numbers` are out of range."""
    for unit, min_value in _EPOCH_UNITS.items():
        if min_value <= np.median(numbers) and np.abs(numbers).max() < 90 * min_value:
            return pd.to_datetime(numbers, unit=unit).round("us")
    return None


def parse_serial_dates(numbers: np.ndarray) -> pd.DatetimeIndex | None:
    """Parse spreadsheet serial dates, or return None if `numbers` are out of range."""
    if _SERIAL_DAY_RANGE[0] <= numbers.min() and numbers.max() <= _SERIAL_DAY_RANGE[1]:
        return pd.Timestamp("1899-12-30") + pd.to_timedelta(np.round(numbers * 86_400), unit="s")
    return None


def _parse_with_format(texts: pd.Index, date_format: str) -> pd.DatetimeIndex:
    """Parse `texts` and express all of them at the UTC offset of the latest one, which the future continues."""
    instants = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    if instants.isna().all():
        return instants.tz_convert(None)
    return instants.tz_convert(pd.to_datetime(texts[instants.argmax()], format=date_format).tz)


def _parse_days(day_texts: pd.Index) -> DatesByFormat:
    normalized = day_texts
    for pattern, replacement in _NORMALIZATIONS:
        normalized = normalized.str.replace(pattern, replacement, regex=True)
    if normalized.str.fullmatch(r"\d\d?-\d\d?-(?:19|20)\d\d").any():
        # A spreadsheet rewrites only the dates that it recognizes, which mixes two-digit and four-digit years.
        normalized = normalized.str.replace(r"^(\d\d?-\d\d?-)(\d\d)$", _expand_two_digit_year, regex=True)
    candidates = {name: pd.to_datetime(normalized, format=name, errors="coerce") for name in _DAY_FORMATS}
    candidates = {name: _correct_century(dates) if "%y" in name else dates for name, dates in candidates.items()}
    max_count = max(dates.notna().sum() for dates in candidates.values())
    candidates = {name: dates for name, dates in candidates.items() if dates.notna().sum() == max_count}
    # No locale puts the month first between dots, or a two-digit year first between dots or slashes.
    rare_prefixes = ("%m-%d", "%y") if "." in day_texts[0] else ("%y",) if "/" in day_texts[0] else ()
    candidates = {name: dates for name, dates in candidates.items() if not name.startswith(rare_prefixes)} or candidates

    densities = {name: _compute_density(dates) for name, dates in candidates.items()}
    best: DatesByFormat = {}
    for name, dates in candidates.items():
        if densities[name] * 1.5 >= max(densities.values()) and not any(map(dates.equals, best.values())):
            best[name] = dates
    return best


def _expand_two_digit_year(match: re.Match[str]) -> str:
    year = 2000 + int(match[2])
    return f"{match[1]}{year - 100 * (year > _MAX_TWO_DIGIT_YEAR)}"


def _correct_century(dates: pd.DatetimeIndex) -> pd.DatetimeIndex:
    return dates.where(~(dates.year > _MAX_TWO_DIGIT_YEAR), dates - pd.DateOffset(years=100))


def _compute_density(dates: pd.DatetimeIndex) -> float:
    """Return the ratio of the smallest interval between `dates` to the mean interval; 1 for even spacing."""
    intervals = np.diff(np.unique(dates.dropna().asi8))
    return float(intervals.min() / intervals.mean()) if len(intervals) else 1.0


def _add_times_of_day(days: pd.DatetimeIndex, time_texts: pd.Index) -> pd.DatetimeIndex:
    if (time_texts == "").all():
        return days
    is_pm, is_am = time_texts.str.contains("pm"), time_texts.str.contains("am")
    half_days = is_pm.astype(int) - ((is_pm | is_am) & time_texts.str.startswith("12:"))
    time_texts = time_texts.str.replace(" ?[ap]m", "", regex=True).str.replace(r" ?(?:z|utc|gmt)$", "Z", regex=True)
    day_texts = pd.Index(days.to_numpy().astype("datetime64[D]").astype(str))
    times = _parse_with_format((day_texts + " " + time_texts.str.replace(",", ".")).str.strip(), "ISO8601")
    return times + pd.to_timedelta(12 * half_days, unit="h")
