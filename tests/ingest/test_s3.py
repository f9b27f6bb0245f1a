import uuid
from datetime import date

import pytest

from nightgate.core.errors import ExportReadError, Fault
from nightgate.ingest.sources import retries
from nightgate.ingest.sources.locations import SourceOptions, fetch_export, list_export_dates

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:botocore")
LOAD_DATE = date(2026, 1, 10)


@pytest.fixture
def bucket(s3_options, monkeypatch):
    import s3fs

    monkeypatch.setattr(retries, "RETRY_DELAYS_SECONDS", (0,))
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    files, name = s3fs.S3FileSystem(**s3_options), uuid.uuid4().hex
    files.mkdir(name)

    class Bucket:
        url = f"s3://{name}"

        def write_file(self, key, data=b"id\n1\n"):
            files.pipe(f"{name}/{key}", data)

    return Bucket()


@pytest.fixture
def fetch_files(bucket, s3_options, tmp_path):
    def fetch_files(pattern, options=None, **settings):
        source = SourceOptions(
            storage_options=s3_options | (options or {}), settle="0s", **settings
        )
        location = f"{bucket.url}/{pattern}"
        return fetch_export(
            location, source, LOAD_DATE, base=tmp_path, into=tmp_path / "in", copy=False
        )

    return fetch_files


def test_s3_object_is_copied_byte_for_byte(bucket, fetch_files, read):
    bucket.write_file("o[1]_2026-01-10.csv", b"id\r\n7\r\n")
    bucket.write_file("o1_2026-01-10.csv")
    [copy] = fetch_files("o[1]_{date}.csv")
    assert copy.read_bytes() == b"id\r\n7\r\n"
    assert read(copy)["id"] == ["7"]


def test_s3_parts_are_sorted_after_marker_exists(bucket, fetch_files):
    for name in ("part-2.csv", "part-1.csv", ".part-1.csv.crc"):
        bucket.write_file(f"2026-01-10/{name}")
    assert fetch_files("{date}/*", marker="_SUCCESS") == []
    bucket.write_file("2026-01-10/_SUCCESS", b"")
    assert [file.name for file in fetch_files("{date}/*", marker="_SUCCESS")] == [
        "part-1.csv",
        "part-2.csv",
    ]
    assert len(fetch_files("{date}")) == len(fetch_files("{date}/")) == 2


def test_s3_prefix_includes_partitions(bucket, fetch_files):
    for name in ("region=EU/part-0.csv", "region=US/part-0.csv", "_SUCCESS"):
        bucket.write_file(f"dt=2026-01-10/{name}")
    assert len(fetch_files("dt={date}", marker="_SUCCESS")) == 2
    bucket.write_file("dt=2026-01-10/late/part-0.csv")
    with pytest.raises(ExportReadError, match="`late`"):
        fetch_files("dt={date}")


def test_s3_listing_is_not_cached(bucket, fetch_files):
    assert fetch_files("{date}/*.csv") == fetch_files("{date}/a.csv") == []
    bucket.write_file("2026-01-10/a.csv")
    assert len(fetch_files("{date}/*.csv")) == len(fetch_files("{date}/a.csv")) == 1


def test_s3_dates_in_bucket_are_listed(bucket, s3_options, tmp_path):
    for key in ("2026/01/09.csv", "2026/01/10.csv", "2026/01/notes.csv"):
        bucket.write_file(key)
    source = SourceOptions(storage_options=s3_options)
    dates = list_export_dates(bucket.url + "/{date:%Y/%m/%d}.csv", source, tmp_path)
    assert dates == [date(2026, 1, 9), LOAD_DATE]


@pytest.mark.parametrize("pattern", ["a.csv", "*.csv"])
def test_s3_invalid_secret_raises_redacted_fault(bucket, fetch_files, pattern):
    bucket.write_file("a.csv")
    with pytest.raises(Fault, match="Could not fetch s3://") as raised:
        fetch_files(pattern, {"secret": "wrong-secret"})
    assert "wrong-secret" not in str(raised.value)


def test_s3_unreachable_server_raises_fault(fetch_files, closed_port):
    with pytest.raises(Fault, match="connect"):
        fetch_files("a.csv", {"endpoint_url": f"http://127.0.0.1:{closed_port}"})
