"""Masks of zeros, which test-backend-ops lacks, and the graphs in which MLA may be expanded."""

import pytest

from llama.programs import GREETING, run

MASKS = ["causal", "window", "blocks", "chats", "scattered", "sparse", "dense", "empty", "finite"]
WITH_GAPS = {"chats", "scattered", "sparse"}
# Over a smaller type, ggml rounds the queries to that type's precision.
TOLERANCES = {"f32": 1e-5, "f16": 2e-3, "f8_e4m3": 2e-2, "q8_0": 4e-2, "q4_0": 4e-2}


@pytest.fixture(scope="module")
def counts(compiled):
    """Checks a graph's result, and returns the plug-in's counts over its two runs."""
    program = compiled("graphs", "-lm")

    def check(graph, mask="causal", cache="f32", queries=12, expand="1"):
        done = run([program, graph, mask, cache, queries], plugin=True, LATENTA_GGML_EXPAND=expand)
        assert float(done.output) < TOLERANCES[cache]
        assert len(GREETING.findall(done.log)) == 1
        nodes = done.nodes("LIGHTNING_INDEXER" if graph == "indexer" else "FLASH_ATTN_EXT")
        assert (nodes["ran"], nodes["declined"]) == (2, 0), done.log
        return nodes

    return check


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("graph", ["grouped", "grouped-rows", "indexer", "mla"])
def test_a_mask_with_gaps_becomes_lists_of_keys(counts, graph, mask):
    assert counts(graph, mask, expand="0")["sparse"] == (mask in WITH_GAPS)


@pytest.mark.parametrize("mask", ["causal", "sparse", "finite"])
def test_negative_rows_are_hidden_where_the_mask_shows_them(counts, mask):
    counts("grouped-rows-padded", mask)


@pytest.mark.parametrize("mask", ["window", "blocks", "chats", "scattered", "sparse"])
def test_the_expanded_form_takes_ranges_and_lists(counts, mask):
    assert counts("mla", mask)["expanded"] == 2


@pytest.mark.parametrize("mask", ["empty", "finite"])
def test_other_masks_keep_the_absorbed_form(counts, mask):
    assert counts("mla", mask)["expanded"] == 1  # The first run has a causal mask.


@pytest.mark.parametrize("variant", ["nope", "temperature", "sinks", "cap"])
def test_the_expanded_form_takes_the_variants_of_mla(counts, variant):
    assert counts(f"mla-{variant}", "server")["expanded"] == 2


@pytest.mark.parametrize("variant", ["output", "reader", "last", "watched", "channels"])
def test_mla_is_not_expanded_where_that_would_show(counts, variant):
    assert counts(f"mla-{variant}")["expanded"] == 0


@pytest.mark.parametrize("cache", ["f16", "f8_e4m3", "q8_0", "q4_0"])
@pytest.mark.parametrize("mask", ["causal", "chats"])
def test_every_graph_reads_every_cache(counts, cache, mask):
    assert counts("mla", mask, cache)["expanded"] == 2
    for graph in ("grouped", "grouped-rows", "indexer", "mla"):
        counts(graph, mask, cache, expand="0")


def test_the_plugin_keeps_working_after_ggml_unloads_it(counts):
    counts("grouped-unloaded")


def test_by_default_only_a_long_prompt_is_expanded(counts):
    assert counts("mla", queries=40, expand="")["expanded"] == 0
    assert counts("mla", queries=1030, expand="")["expanded"] == 2


def test_a_prompt_is_expanded_beside_the_single_tokens_of_other_chats(counts):
    assert counts("mla", "server", queries=200, expand="")["expanded"] == 2
