"""ASNM features of packet sequences, named as in the ASNM-TUN table. See docs/papers.md."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.jit import njit

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]

_COEFFICIENT_COUNT = 10
_TIME_BIN_COUNT = 10
_VOLUME_BIN_COUNT = 20
_STATISTICS = ("Med", "Mod", "Mean", "Sig", "Sum")
# A real or imaginary part below this fraction of a sequence's magnitude is rounding error.
_ROUNDING_TOLERANCE = 1e-12
_FLAGS = ("Fin", "Syn", "Rst", "Psh", "Ack", "Urg", "Ece", "Cwr")  # from the lowest bit
_SPANS_SECONDS = (1, 4, 8, 32, 64)
_VOLUME_BINNINGS = (*((span, 4) for span in _SPANS_SECONDS), (64, 2), (64, 1))  # (seconds, KB)
_POLYNOMIAL_ORDERS = (3, 5, 8, 10, 13)
_SLICE_COUNTS = (1, 2, 4, 8)

type _Columns = Iterator[tuple[str, FloatArray]]

PACKET_SCHEMA = pl.Schema(
    {
        "connection": pl.Int64(),  # numbered from 0
        "seconds": pl.Float64(),  # since the connection's start
        "outbound": pl.Boolean(),  # sent by the client
        "length": pl.Float64(),  # as an Ethernet frame
        "flags": pl.UInt8(),
        "header_words": pl.UInt8(),  # of TCP
        "payload": pl.UInt32(),
    }
)


class _Sequences:
    """One sequence of packets, possibly empty, for each of `count` connections."""

    def __init__(self, packets: pl.DataFrame, count: int) -> None:
        self.packets, self.count = packets, count
        self.ids = packets["connection"].to_numpy()
        self.lengths, self.times = packets["length"].to_numpy(), packets["seconds"].to_numpy()
        self.sizes = np.bincount(self.ids, minlength=count)

    def sum_values(self, values: NDArray[Any]) -> FloatArray:
        return np.bincount(self.ids, values, self.count).astype(np.float64)

    def compute_gaps(self) -> _Sequences:
        """Return each packet but a connection's first, with `seconds` since the previous one."""
        gaps = self.packets.with_columns(pl.col("seconds").diff())
        return _Sequences(gaps.filter(pl.col("connection").diff() == 0), self.count)

    def map_rows(
        self, width: int, compute: Callable[..., FloatArray], *columns: NDArray[Any]
    ) -> FloatArray:
        """Call `compute` with one matrix row per sequence, for each size. Empty ones give 0."""
        result, starts = np.zeros((self.count, width)), self.sizes.cumsum() - self.sizes
        # n items have at most sqrt(2n) distinct sizes.
        for size in np.unique(self.sizes[self.sizes > 0]):
            ids = np.flatnonzero(self.sizes == size)
            items = starts[ids, None] + np.arange(size)
            result[ids] = compute(*(column[items].astype(np.float64) for column in columns))
        return result


def _compute_statistics(rows: FloatArray) -> FloatArray:
    """Return _STATISTICS, with the sample deviation and the largest of tied modes."""
    rows, size = np.sort(rows)[:, ::-1], rows.shape[1]
    index = np.arange(size)
    run_start = np.maximum.accumulate(index * (np.diff(rows, prepend=np.inf) != 0), axis=1)
    mode = rows[np.arange(len(rows)), (index - run_start).argmax(axis=1)]
    median = (rows[:, (size - 1) // 2] + rows[:, size // 2]) / 2
    deviation = rows.std(axis=1, ddof=min(1, size - 1))
    return np.column_stack([median, mode, rows.mean(axis=1), deviation, rows.sum(axis=1)])


def _compute_fourier(rows: FloatArray) -> FloatArray:
    """Return the moduli of the first coefficients, then their angles in degrees."""
    spectrum = np.zeros((len(rows), _COEFFICIENT_COUNT), complex)
    spectrum[:, : rows.shape[1]] = np.fft.fft(rows)[:, :_COEFFICIENT_COUNT]
    noise = _ROUNDING_TOLERANCE * np.abs(rows).sum(axis=1, keepdims=True)
    real, imaginary = (
        np.where(np.abs(part) > noise, part, 0) for part in (spectrum.real, spectrum.imag)
    )
    return np.hstack([np.hypot(real, imaginary), np.degrees(np.arctan2(imaginary, real))])


def _fit_polynomial(order: int, rows: FloatArray, x: FloatArray | None = None) -> FloatArray:
    """Fit as `numpy.polyfit` does, against `x` or the indices; highest power first.

    Columns are scaled to unit norm, and an underdetermined fit has the minimum norm.
    """
    x = np.arange(float(rows.shape[1]))[None] if x is None else x
    powers = np.vander(x.ravel(), order + 1).reshape(*x.shape, -1)
    scale = np.linalg.norm(powers, axis=1, keepdims=True)
    scale[scale == 0] = 1
    left, singular, right = np.linalg.svd(powers / scale, full_matrices=False)
    is_significant = singular > x.shape[1] * np.finfo(float).eps * singular[:, :1]
    inverse = np.divide(1, singular, out=np.zeros_like(singular), where=is_significant)
    return np.asarray(((rows[:, None] @ left) * inverse[:, None] @ right / scale)[:, 0])


def _compute_gaussian_products(slice_count: int, rows: FloatArray) -> FloatArray:
    """Weight each slice by a Gaussian that spans it with three deviations each way."""
    if (size := rows.shape[1]) < slice_count:
        return np.zeros((len(rows), slice_count))
    index = np.arange(size)
    in_slice = (index * slice_count // size)[:, None] == np.arange(slice_count)
    width = in_slice.sum(axis=0)
    centre = index @ in_slice / width
    weights = np.exp(-0.5 * ((index[:, None] - centre) * 6 / width) ** 2) * in_slice
    return np.asarray(rows @ (weights / weights.sum(axis=0)))


@njit(cache=True, boundscheck=True)
def _count_volume_bins(
    ids: IntArray, lengths: FloatArray, count: int, bin_bytes: int
) -> FloatArray:
    """Count each sequence's packets in bins that close at `bin_bytes`."""
    counts = np.zeros((count, _VOLUME_BIN_COUNT))
    bin_index, byte_count = 0, 0.0
    for item in range(len(ids)):
        if item and ids[item] != ids[item - 1]:
            bin_index, byte_count = 0, 0.0
        if bin_index < _VOLUME_BIN_COUNT:
            counts[ids[item], bin_index] += 1
        byte_count += lengths[item]
        if byte_count >= bin_bytes:
            bin_index, byte_count = bin_index + 1, 0.0
    return counts


def compute_packet_features(packets: pl.DataFrame, count: int) -> pl.DataFrame:
    """Return one row for each of `count` connections; `packets` is sorted by connection, time."""
    columns = dict(_iter_features(packets, count))
    for name, total in (("RatInOutB", "SumPktLen"), ("RatInOutPkt", "SumPkt")):
        inbound, outbound = columns[f"{total}In"], columns[f"{total}Out"]
        columns[name] = np.divide(inbound, outbound, out=np.zeros(count), where=outbound > 0)
    return pl.DataFrame(columns)


def _iter_features(packets: pl.DataFrame, count: int) -> _Columns:
    both = _Sequences(packets, count)
    gaps = both.compute_gaps()
    length, payload = both.sum_values(both.lengths), both.sum_values(packets["payload"].to_numpy())
    yield "SessDuration", gaps.sum_values(gaps.times)
    yield "Bytes3WH2FIN", length
    yield "BytesTCPSess", payload
    yield "BytesTCPOverhead", length - payload
    yield from _iter_statistics("TCPHdrLen", both, packets["header_words"].to_numpy())
    for direction in ("In", "Out"):
        sequences = _Sequences(packets.filter(outbound=direction == "Out"), count)
        yield from _iter_flags_and_gaps(direction, sequences)
        yield from _iter_sizes(direction, sequences)
        yield from _iter_fits(direction, sequences)
        yield from _iter_spectrum(direction, sequences, sequences.lengths)
        yield from _iter_gaussians(direction, sequences, sequences.lengths, _SLICE_COUNTS)
    yield from _iter_flags_and_gaps("All", both)
    yield from _iter_gaussians("All", both, both.lengths, _SLICE_COUNTS)
    # Both directions as one sequence, with negative inbound lengths.
    signed = np.where(packets["outbound"].to_numpy(), both.lengths, -both.lengths)
    yield from _iter_vector(
        "PolyInd3ordAllN", both.map_rows(4, partial(_fit_polynomial, 3), signed)
    )
    yield from _iter_gaussians("AllN", both, signed, [8])
    yield from _iter_spectrum("AllN", both, signed)


def _iter_vector(name: str, matrix: FloatArray) -> _Columns:
    return ((f"{name}[{index}]", column) for index, column in enumerate(matrix.T))


def _iter_statistics(name: str, sequences: _Sequences, values: NDArray[Any]) -> _Columns:
    matrix = sequences.map_rows(len(_STATISTICS), _compute_statistics, values)
    return zip((kind + name for kind in _STATISTICS), matrix.T, strict=True)


def _iter_flags_and_gaps(direction: str, sequences: _Sequences) -> _Columns:
    flags = sequences.packets["flags"].to_numpy()
    counts = {name: sequences.sum_values(flags >> bit & 1) for bit, name in enumerate(_FLAGS)}
    yield from ((f"ConTcp{name}Cnt{direction}", count) for name, count in counts.items())
    yield f"ConTcpRstAck{direction}", counts["Rst"] + counts["Ack"]
    gaps = sequences.compute_gaps()
    columns = _iter_statistics(f"Tdiff2Pkts{direction.removeprefix('All')}", gaps, gaps.times)
    yield from (column for column in columns if not column[0].startswith(("Mod", "Sum")))


def _iter_sizes(direction: str, sequences: _Sequences) -> _Columns:
    """Yield length statistics, packet counts, and bins by time and volume of the first seconds."""
    ids, times, lengths, count = sequences.ids, sequences.times, sequences.lengths, sequences.count
    has_payload = sequences.packets["payload"].to_numpy() > 0
    yield from _iter_statistics(f"PktLen{direction}", sequences, lengths)
    yield f"SumPkt{direction}", sequences.sizes.astype(np.float64)
    yield f"CntDataPkt{direction}", sequences.sum_values(has_payload)
    yield f"CntNondPkt{direction}", sequences.sum_values(~has_payload)
    for kind, values in (("Pkt", np.ones(len(times))), ("PktLen", lengths)):
        for span in _SPANS_SECONDS:
            in_span = times < span
            bins = (times[in_span] * _TIME_BIN_COUNT / span).astype(int)
            indices = ids[in_span] * _TIME_BIN_COUNT + bins
            sums = np.bincount(indices, values[in_span], count * _TIME_BIN_COUNT).astype(np.float64)
            yield from _iter_vector(
                f"{direction}{kind}{span}s10i", sums.reshape(-1, _TIME_BIN_COUNT)
            )
    for span, kilobytes in _VOLUME_BINNINGS:
        in_span = times < span
        counts = _count_volume_bins(ids[in_span], lengths[in_span], count, kilobytes * 1024)
        yield from _iter_vector(f"{direction}Pkt{span}s20iTr{kilobytes}KB", counts)


def _iter_fits(direction: str, sequences: _Sequences) -> _Columns:
    for kind, x in (("Ind", []), ("Time", [sequences.times])):
        for order in _POLYNOMIAL_ORDERS:
            fit = sequences.map_rows(
                order + 1, partial(_fit_polynomial, order), sequences.lengths, *x
            )
            yield from _iter_vector(f"Poly{kind}{order}ord{direction}", fit)


def _iter_spectrum(direction: str, sequences: _Sequences, values: FloatArray) -> _Columns:
    matrix = sequences.map_rows(2 * _COEFFICIENT_COUNT, _compute_fourier, values)
    yield from _iter_vector(f"FourGonModul{direction}", matrix[:, :_COEFFICIENT_COUNT])
    yield from _iter_vector(f"FourGonAngle{direction}", matrix[:, _COEFFICIENT_COUNT:])


def _iter_gaussians(
    direction: str, sequences: _Sequences, values: FloatArray, slice_counts: Iterable[int]
) -> _Columns:
    for count in slice_counts:
        products = sequences.map_rows(count, partial(_compute_gaussian_products, count), values)
        yield from _iter_vector(f"GaussProds{count}{direction}", products)


_SIDE = r"(?P<side>In|Out|AllN?|)"
_STATISTIC = r"(?P<statistic>Med|Mean|Sig|Sum|Mod)"
_TERMS = {
    **{"In": "the server's", "Out": "the client's", "All": "all", "AllN": "all", "": "all"},
    **{"Med": "median", "Mean": "mean", "Sig": "spread in", "Sum": "total", "Mod": "commonest"},
}
_SCALAR_DESCRIPTIONS = {
    f"{_STATISTIC}PktLen{_SIDE}": "{statistic} bytes of {side} packets",
    f"{_STATISTIC}Tdiff2Pkts{_SIDE}": "{statistic} seconds between {side} packets",
    f"{_STATISTIC}TCPHdrLen": "{statistic} TCP header words",
    f"ConTcpRstAck{_SIDE}": "Rst and Ack flags in {side} packets",
    f"ConTcp(?P<flag>...)Cnt{_SIDE}": "{flag} flags in {side} packets",
    f"SumPkt{_SIDE}": "count of {side} packets",
    f"CntDataPkt{_SIDE}": "count of {side} packets with data",
    f"CntNondPkt{_SIDE}": "count of {side} packets without data",
    "Bytes3WH2FIN": "bytes in all",
    "BytesTCPSess": "bytes of payload",
    "BytesTCPOverhead": "bytes of headers",
    "RatInOutB": "bytes received for each sent",
    "RatInOutPkt": "packets received for each sent",
    "SessDuration": "duration",
    "CntOfOldFlows": "connections between these hosts in the 5 minutes before",
    "CntOfNewFlows": "connections between these hosts in the 5 minutes after",
}
_VECTOR_DESCRIPTIONS = {
    rf"FourGon(Modul|Angle){_SIDE}\[\d+]": "the repeating pattern of sizes in {side} packets",
    rf"(PolyInd\d+ord|GaussProds\d){_SIDE}\[\d+]": "the order of sizes in {side} packets",
    rf"PolyTime\d+ord{_SIDE}\[\d+]": "how the sizes of {side} packets change over time",
    rf"{_SIDE}Pkt(Len)?(?P<seconds>\d+)s.*": "the pace of {side} packets in the first {seconds} s",
}


def describe_asnm_feature(name: str) -> tuple[str, bool]:
    """Return the description of `name`, and whether its value is meaningful in isolation."""
    for patterns in (_SCALAR_DESCRIPTIONS, _VECTOR_DESCRIPTIONS):
        for pattern, template in patterns.items():
            if match := re.fullmatch(pattern, name):
                terms = {key: _TERMS.get(term, term) for key, term in match.groupdict().items()}
                return template.format(**terms), patterns is _SCALAR_DESCRIPTIONS
    raise ValueError(f"unknown ASNM feature {name!r}")
