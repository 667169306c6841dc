"""Addresses, lists, DNS names and the farm file. No name here reaches a resolver."""

import socket
import types

import pytest

from farm_client import FarmUnavailable
from farm_client.farms.address import Address, read_file, resolve
from farm_client.farms.connection import Connection

FILE = "# the lab\nbox-a\nbox-b:20100 8  # shared\nfarm://Se-cret@10.0.0.3:20101 16\n[fd00::4]:20102\n"
FARMS = [
    Address("box-a"),
    Address("box-b", 20100, max_workers=8),
    Address("10.0.0.3", 20101, "Se-cret", max_workers=16),
    Address("fd00::4", 20102),
]


@pytest.fixture(autouse=True)
def records(monkeypatch):
    known = {}

    def look_up(name, port, *_, **__):
        if name not in known:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET6 if ":" in ip else socket.AF_INET, 1, 6, "", (ip, 0)) for ip in known[name]]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "farms.txt").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_file(tmp_path / "farms.txt")

    return read


SAVED = {
    "plain": FILE,
    "byte-order mark": FILE.encode("utf-8-sig"),
    "two such files joined": ("\ufeff" + FILE.replace("farm://", "\ufefffarm://")),
    "UTF-16": FILE.encode("utf-16"),
    "Latin-1 comment": FILE.replace("the lab", "salle é").encode("latin-1"),
    "CRLF": FILE.replace("\n", "\r\n"),
    "CR": FILE.replace("\n", "\r"),
    "no last newline": FILE.rstrip(),
    "blank lines": FILE.replace("\n", "\n\n \t\n"),
    "indented": FILE.replace("\n", " \n   "),
    "tabs": FILE.replace(" ", "\t"),
    "no-break spaces": FILE.replace(" ", "\xa0"),
    "commas": FILE.replace(" 8", ", 8").replace(" 16", ",16").replace("box-a", "box-a,"),
    "quoted cells": FILE.replace("box-b:20100 8", '"box-b:20100";"8"'),
    "limits as decimals": FILE.replace(" 8", ",8.0").replace(" 16", ",16.00"),
    "capitals": FILE.upper().replace("SE-CRET", "Se-cret"),
    "comment with no space": FILE.replace("box-a", "box-a#ours") + "#farm://token@box-z\n",
}


@pytest.mark.parametrize("how", SAVED)
def test_a_farm_file_reads_the_same_however_it_was_saved(read, how):
    assert read(SAVED[how]) == FARMS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("box many", "most workers"),
        ("box -1", "most workers"),
        ("box 4 8", "one address a line"),
        ("box-a, box-b", "one address a line"),
        ("box:port", "must be a number"),
        ("box: 20099", "must be a number"),
        ("http://box", "starts with farm://"),
        ("10.0.0.256", "not a host name"),
        ("farm://hunter2\x1b@box", "not printable"),
        ("16", "not a host name"),
        (",-", "not a host name"),
        ("-----", "not a host name"),
        ("address", "looks like a heading"),
        ("Address,Max workers", "looks like a heading"),
        ("Total,44", "looks like a heading or a total.*Total:20099"),
        ("box 8.5", "whole number"),
        ("box 1.000", "whole number"),
        ("box 20100", "looks like a port.*Write box:20100"),
        ("farm://hunter2@box:0", "must be a number"),
        ("farm://hunter2@box,#N/A", "#N/A is a spreadsheet's error.*most workers"),
        ('"box";"#DIV/0!";"# ours"', "#DIV/0! is a spreadsheet's error"),
        ("box\t#name?", "spreadsheet's error"),
        ("#REF!,8", "#REF! is a spreadsheet's error.*address"),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, line, cause):
    with pytest.raises(ValueError, match=rf"farms\.txt, line 3: .*{cause}") as caught:
        read(f"# page\x0cbreak\r\n\r\n{line}\r\nbox-z\r\n")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("comment", ["# comment", "#comment", "#fast!", "#ref", "# N/A", "#n/another"])
def test_a_comment_may_stand_where_the_limit_would(read, comment):
    assert read(f"{comment}\nbox {comment}") == [Address("box")]


def test_a_spreadsheets_error_after_the_limit_is_a_comment(read):
    assert read("box,8,#N/A") == [Address("box", max_workers=8)]


def test_a_large_limit_is_no_port_where_the_port_is_given(read):
    assert read("box:20099 2048") == [Address("box", max_workers=2048)]


def test_a_name_that_no_host_has_is_named_with_its_line(read):
    (_, unknown) = read("total:20099\nGesamt,44")
    with pytest.raises(FarmUnavailable, match=r"farms\.txt, line 2: no host has the name 'gesamt'"):
        Connection(unknown).call("ping")


def test_a_token_may_hold_a_hash(read):
    assert read("farm://ab#cd@box 2 # note") == [Address("box", token="ab#cd", max_workers=2)]


def test_a_missing_farm_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"none\.txt cannot be read: No such file"):
        resolve(f"@{tmp_path}/none.txt")


def test_lists_strings_and_files_mix_and_repeats_count_once(tmp_path, monkeypatch):
    (tmp_path / "my farms.txt").write_text("10.0.0.2\n10.0.0.3\n")
    monkeypatch.setenv("FARM_ADDRESS", "10.0.0.1, 10.0.0.2 10.0.0.3")
    expected = [Address(f"10.0.0.{n}") for n in (1, 2, 3)]
    assert resolve(None) == resolve(["10.0.0.1,10.0.0.2", f"@{tmp_path}/my farms.txt"]) == expected


def test_each_record_of_a_name_is_a_farm(records):
    records["fleet"] = ["10.0.0.2", "10.0.0.1", "10.0.0.2"]
    found = resolve("farm://secret@fleet:7")
    assert [str(one) for one in found] == ["10.0.0.1:7", "10.0.0.2:7"]
    assert {(one.host, one.token) for one in found} == {("fleet", "secret")}


def test_a_box_with_both_kinds_of_record_is_one_farm_and_keeps_its_name(records):
    records["box"] = ["fd00::1", "10.0.0.1"]
    assert [(str(one), one.ip) for one in resolve("box")] == [("box:20099", "10.0.0.1")]


def test_a_farm_stays_the_same_when_its_name_gains_records(records):
    records["fleet"] = ["10.0.0.1"]
    (first,) = resolve("fleet")
    records["fleet"].append("10.0.0.2")
    assert resolve("fleet")[0] == first


def test_a_name_keeps_its_records_while_the_resolver_fails(records):
    records["fleet"] = ["10.0.0.1", "10.0.0.2"]
    before = resolve("fleet")
    records.clear()
    assert resolve("fleet", before) == before
    assert resolve("fleet") == [Address("fleet")]


def test_a_farm_in_place_of_its_address_is_told_so():
    with pytest.raises(ValueError, match=r"not SimpleNamespace\. Give its \.address"):
        resolve(types.SimpleNamespace(address="box"))
