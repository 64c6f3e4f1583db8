"""Arc lengths between latitude and longitude pairs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_namespace
from gpucluster._arrays.inputs import as_floats, get_float_name
from gpucluster._arrays.ops import find_nonzero
from gpucluster._distance.base import Metric
from gpucluster._distance.spherical import SphericalMetric

EARTH_RADIUS_METERS = 6_371_008.8


@dataclass(frozen=True)
class GreatCircleMetric(SphericalMetric):
    root: bool = True
    max_latitude: float = math.pi / 2
    allows_zero_norm = False

    def configure(self, parameters: Mapping[str, Any], *samples: Array) -> Metric:
        if (n_features := samples[0].shape[1]) != 2:
            raise ValueError(
                f"metric={self.name!r} requires 2 columns, latitude and longitude; "
                f"got {n_features}."
            )
        return self

    def transform(self, samples: Array, first_row: int = 0) -> Array:
        # The tolerance admits a pole rounded to float32.
        limit = self.max_latitude * (1 + 1e-7)
        magnitudes = get_namespace(samples).abs(as_floats(samples, get_float_name(samples)))
        invalid = find_nonzero((magnitudes[:, 0] > limit) | (magnitudes[:, 1] > 4 * limit))
        if invalid.shape[0]:
            row = int(invalid[0])
            unit = "degrees" if self.name == "geo" else "radians"
            advice = (
                "Check the column order." if self.name == "geo" else "Use metric='geo' for degrees."
            )
            raise ValueError(
                f"metric={self.name!r} takes latitude, then longitude, in {unit}, but row "
                f"{first_row + row} is ({float(samples[row, 0]):g}, {float(samples[row, 1]):g}). "
                f"{advice}"
            )
        return super().transform(samples)

    def convert_to_coordinates(self, vectors: Array) -> Array:
        """Return the latitude and longitude of each 3-D vector's direction."""
        xp = get_namespace(vectors)
        x, y, z = (vectors[:, axis] for axis in range(3))
        radians = xp.stack([xp.atan2(z, xp.hypot(x, y)), xp.atan2(y, x)], axis=1)
        return radians * (self.max_latitude / (math.pi / 2))

    def count_output_features(self, n_features: int) -> int:
        return 3

    def _transform_block(self, block: Array) -> Array:
        xp = get_namespace(block)
        to_radians = math.pi / 2 / self.max_latitude
        latitude = block[:, 0] * to_radians
        longitude = block[:, 1] * to_radians
        cosine = xp.cos(latitude)
        columns = [cosine * xp.cos(longitude), cosine * xp.sin(longitude), xp.sin(latitude)]
        return xp.stack(columns, axis=1)


METRICS = [
    GreatCircleMetric("haversine", radius=1.0),
    GreatCircleMetric("geo", radius=EARTH_RADIUS_METERS, max_latitude=90.0),
]
