"""Detection of latitude and longitude from column names."""

import re
from collections.abc import Iterable
from typing import Any

_NAME_PATTERNS = (
    r"(.*[\W_])?lat(itude)?([\W_].*)?|纬度",
    r"(.*[\W_])?(lon|lng|long|longitude)([\W_].*)?|经度",
)


def find_coordinate_columns(names: Iterable[Any]) -> list[list[int]]:
    """Return the indices of the latitude columns in `names`, and of the longitude columns."""
    lowercase_names = [str(name).lower() for name in names]
    return [
        [index for index, name in enumerate(lowercase_names) if re.fullmatch(pattern, name)]
        for pattern in _NAME_PATTERNS
    ]


def check_coordinate_order(data: Any, name: str, metric: str) -> None:
    """Raise if the column names of `data` indicate the order (longitude, latitude)."""
    columns = list(getattr(data, "column_names", None) or getattr(data, "columns", ()))
    latitudes, longitudes = find_coordinate_columns(columns)
    if len(columns) == 2 and latitudes != longitudes and (latitudes == [1] or longitudes == [0]):
        raise ValueError(
            f"metric={metric!r} takes latitude, then longitude, but the columns of {name} are "
            f"{columns}. Pass {name}[{columns[::-1]}]."
        )
