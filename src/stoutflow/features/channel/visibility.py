"""Subnets of which the input holds only requests, or only replies."""

from dataclasses import dataclass

import polars as pl

from stoutflow.flows.addresses import get_subnet
from stoutflow.flows.attempts import MAX_SYN_BYTES
from stoutflow.flows.direction import IS_TCP

# A local /24 or /48, and the direction of its flows: routes to the Internet are not the local ones.
_SEGMENT_KEY = ("network", "direction")
_MIN_FLOW_COUNT = 20  # that show only one direction
_FROM_LOCAL, _TO_LOCAL = pl.col("from_inside"), pl.col("to_local")


@dataclass(frozen=True)
class OneSidedSubnets:
    """Its methods take rows with the endpoints, `from_inside` and `to_local`."""

    segments: pl.DataFrame  # with their counts of flows that show only `requests` or `replies`

    @classmethod
    def detect(cls, rows: pl.DataFrame) -> OneSidedSubnets:
        """`rows` are merged aggregates with `flows`, `visibility`, `purpose` and `failed`."""
        visibility, flows = pl.col("visibility"), pl.col("flows")
        is_two_way = (visibility == "answered") & (pl.col("purpose") == "attempt")
        is_two_way &= ~pl.col("failed") & (pl.col("sent") > 0) & (pl.col("received") > 0)
        if (
            rows.select((flows * visibility.is_in(["request", "reply"])).sum()).item()
            < _MIN_FLOW_COUNT
        ):
            rows = rows.clear()
        counts = (
            _add_segments(rows)
            .group_by(_SEGMENT_KEY)
            .agg(
                both=(flows * is_two_way).sum(),
                requests=(flows * (visibility == "request")).sum(),
                replies=(flows * (visibility == "reply")).sum(),
            )
        )
        one_sided = pl.col("requests") + pl.col("replies")
        counts = counts.drop_nulls().filter(
            one_sided >= _MIN_FLOW_COUNT, one_sided >= pl.col("both")
        )
        return cls(counts.sort(_SEGMENT_KEY))

    def __bool__(self) -> bool:
        return not self.segments.is_empty()

    def list_networks(self, observed: str) -> list[str]:
        """Return those of which mostly "requests", or mostly "replies", were observed."""
        is_majority = pl.col(observed) == pl.max_horizontal("requests", "replies")
        return self.segments.filter(is_majority)["network"].unique(maintain_order=True).to_list()

    def find_unobservable_replies(self, conversations: pl.DataFrame) -> pl.Series:
        """Return the conversations that did not fail, because no reply would have been observed.

        SYNs that nothing follows did fail: after a reply the client would have continued.
        """
        has_only_syns = IS_TCP & (pl.col("sent") <= MAX_SYN_BYTES * pl.col("packets"))
        silent = conversations.filter(
            pl.col("failures") > 0, pl.col("received") == 0, ~has_only_syns
        )
        return silent["channel"].filter(self._is_in_segments(silent, "requests"))

    def is_unobserved_request(self, rows: pl.DataFrame) -> pl.Series:
        """Whether each row's small replies stand for attempts. Elsewhere they are backscatter."""
        is_small_reply = rows["purpose"] == "small reply"
        if self.segments["replies"].sum() < max(_MIN_FLOW_COUNT, rows["flows"].sum() / 100):
            return is_small_reply & False
        return is_small_reply & self._is_in_segments(rows, "replies")

    def _is_in_segments(self, rows: pl.DataFrame, observed: str) -> pl.Series:
        segments = self.segments.filter(pl.col(observed) >= _MIN_FLOW_COUNT / 2)
        matches = (
            _add_segments(rows)
            .select(_SEGMENT_KEY)
            .join(segments, on=_SEGMENT_KEY, how="left", maintain_order="left")
        )
        return matches["both"].is_not_null()


def _add_segments(rows: pl.DataFrame) -> pl.DataFrame:
    address = pl.when(_FROM_LOCAL).then("src_ip").when(_TO_LOCAL).then("dst_ip")
    direction = _FROM_LOCAL.cast(pl.UInt8) + 2 * _TO_LOCAL.cast(pl.UInt8)
    return rows.with_columns(network=get_subnet(address), direction=direction)
