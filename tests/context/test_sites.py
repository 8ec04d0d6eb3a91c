import polars as pl
import pytest
from publicsuffixlist import PublicSuffixList

from stoutflow.context.lists import KNOWN, RESOLVERS, PublicLists
from stoutflow.context.sites import Sites

LISTS = PublicLists()


def find_sites(names):
    return Sites.from_lists(LISTS).attach(pl.DataFrame({"name": names}))


def test_sites_agree_with_the_suffix_lists_own_library():
    oracle = PublicSuffixList()
    suffixes = [rule.split()[0].lstrip("!").replace("*", "any") for rule in LISTS.suffixes()]
    names = [f"www.shop.{suffix}" for suffix in suffixes]
    names += [f"a.{site}" for site in LISTS.entries(KNOWN).gather_every(100)]
    rows = find_sites(names)
    expected = pl.Series([oracle.privatesuffix(name) for name in names])
    differing = rows.filter(rows["site"] != expected)
    # The lists of dynamic DNS and of abused services can only cut a site finer.
    assert set(differing["hosting"]) <= {"dynamic", "service", "tenant"}
    assert differing.height < len(names) / 50
    assert (rows["site"].str.len_bytes() >= expected.str.len_bytes()).all()


@pytest.mark.parametrize(
    ("name", "site", "hosting", "popular"),
    [
        ("www.bbc.co.uk", "bbc.co.uk", "registered", True),
        ("x1.cloudfront.net", "x1.cloudfront.net", "tenant", False),
        ("a.b.duckdns.org", "b.duckdns.org", "dynamic", False),
        ("api.github.com", "github.com", "service", True),
        ("printer.office.lan", "office.lan", "unregistered", False),
        ("google.com.quartz-example.net", "quartz-example.net", "registered", False),
        (r"evil\x2egoogle.com", "com", "registered", False),
        ("<script>", "invalid", "unregistered", False),
        ("192.0.2.1", "192.0.2.1", None, False),
    ],
)
def test_site_hosting_and_popularity(name, site, hosting, popular):
    assert find_sites([name]).select("site", "hosting", "popular").row(0) == (
        site,
        hosting,
        popular,
    )


@pytest.mark.parametrize("name", [KNOWN, *RESOLVERS])
def test_binary_search_agrees_with_the_parsed_list(name):
    entries = LISTS.entries(name)
    expected = {entries[0], entries[-1], *entries.gather_every(len(entries) // 100)}
    absent = {"", "~", "hostname", *(f"{entry}!" for entry in expected)}
    assert set(LISTS.select_listed(name, pl.Series([*expected, *absent]))) == expected


def test_user_list_may_be_unsorted_and_hold_networks(tmp_path):
    (tmp_path / RESOLVERS[0]).mkdir()
    (tmp_path / RESOLVERS[0] / "list.json").write_text('{"list": ["203.0.113.9", "192.0.2.0/24"]}')
    addresses = pl.Series(["192.0.2.7", "203.0.113.9", "203.0.113.10"])
    is_listed = PublicLists(tmp_path).contains_addresses(RESOLVERS, addresses)
    assert is_listed.to_list() == [True, True, False]
