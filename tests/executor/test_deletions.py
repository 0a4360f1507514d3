"""Deleting a wait, a fence or a barrier from our PTX is caught, unless it is one of those that are listed here."""

import itertools
import re

import pytest

import tilewright as tw

from .deletions import delete_each
from .test_our_code import attend, multiply, split_a_sum

# Patterns of `target: before ; [deleted] ; after`, and why the program is right without the instruction.
REDUNDANT = {
    r"mbarrier\.init\S* ; \[fence\.proxy\.async": (
        "The model has TMA reach its mbarrier through the generic proxy, as mbarrier.init does."
    ),
    r"sm_90a: .* \[bar\.warp\.sync\] ; mbarrier\.arrive": (
        "One lane releases a slot for its warp. Here only wgmma read the slot, and the whole warp has waited for that."
    ),
    r"\[bar\.warp\.sync\] ; tcgen05\.commit": "The lane that commits has issued the products itself.",
    r"\[tcgen05\.fence::after_thread_sync\] ; (tcgen05\.mma|tcgen05\.dealloc|ld\.shared|mbarrier\.try_wait)": (
        "The MMA warp fences after each of its two waits, and either fence will do. Allocating and freeing are"
        " synchronous."
    ),
    r"\[tcgen05\.fence::before_thread_sync\] ; bar\.sync": "Nothing has touched tensor memory since the last fence.",
    r"\[mbarrier\.arrive\S*\] ; barrier\.cluster|sm_90a: bar\.warp\.sync ; \[mbarrier\.arrive\S*\] ; bar\.sync": (
        "It releases the last slot, for which the producer has no more use."
    ),
    r"sm_90a: mbarrier\.arrive\S* ; \[bar\.sync\] ; st\.shared": (
        "It frees the ring's memory for what follows the loop, and here that was given other memory."
    ),
    r"\[bar\.sync\] ; barrier\.cluster|barrier\.cluster\S* ; \[bar\.sync\]": (
        "Barriers are placed as if the cluster's were not there, and that one orders the block's own warps too."
    ),
    r"bar\.sync ; \[bar\.warp\.sync\]": "It releases the queries, and the warp has synchronised since it read them.",
    r"\[cp\.async\.commit_group\] ; cp\.async\.wait_group|commit_group ; \[cp\.async\.wait_group\] ; cp\.async\.cg": (
        "The queries are waited for at once, but are first read in the loop, whose own wait covers all older copies."
    ),
}


def products():
    multiply(m=150, n=64, k=208, tile=(64, 64, 32))


def attentions(tile=(64, 64)):
    """A long loop fills the rings of keys and values, and many short ones that of the queries."""
    for queries, keys in ((64, 64 * 5), (64 * 4, 30)):
        attend(queries, keys, tile)


def narrow_attentions():
    """Here sm_80 stages the result where the ring was, so that the wait after the loop is needed."""
    attentions((64, 32))


CASES = [
    *itertools.product([products, attentions], ["sm_75", "sm_90a", "sm_120"]),
    (products, "sm_80"),
    (narrow_attentions, "sm_80"),
    (products, "sm_100"),
    (split_a_sum, "sm_90a"),
]


@pytest.mark.slow
@pytest.mark.parametrize("check, target", CASES)
def test_a_deletion_is_caught(check, target):
    with tw.target(target):
        count, unnoticed = delete_each(check)
    listed = re.compile("|".join(REDUNDANT))
    print(f"{len(unnoticed)} of {count} go unnoticed:", *unnoticed.items(), sep="\n")
    assert {line: text for line, text in unnoticed.items() if not listed.search(f"{target}: {text}")} == {}
    assert len(unnoticed) < count / 3


@pytest.mark.slow
def test_no_kind_of_wait_can_be_deleted_from_attention_in_tensor_memory():
    """Each of its six rings has its own guards, but a commit covers all earlier dots and a wait::st all earlier stores.
    So one ring's wait often stands in for another's, and only deleting all of a kind is sure to do harm."""
    with tw.target("sm_100"):
        count, unnoticed = delete_each(attentions, by_name=True)
    assert count > 50 and unnoticed == {}
