"""The passes that end tracing, on a few lines of IR."""

import numpy as np
import pytest

from tests.compiler.on_text import computed, edited, named, verified
from tilewright.compiler.frontend.long_loops import widen_long_loops
from tilewright.compiler.frontend.polling import mark_polling_loads
from tilewright.compiler.ir import verify

SUM_OF_INDICES = """
    kernel k(%out: pointer<int32>, %live: int1, %start: int32, %end: int32):
      %zero: int32 = constant value=0
      %count = sub %end, %start
      %sum = for %count, %zero
        region(%i: int32, %total: int32):
          %more = add %total, %i
          yield %more
      store %out, %live, %sum
"""


@pytest.mark.parametrize("count, dtype", [("sub %end, %start", "int64"), ("max %end, %zero", "int32")])
def test_a_count_is_widened_only_if_it_may_have_wrapped(count, dtype):
    function = verified(edited(SUM_OF_INDICES, ("sub %end, %start", count)))
    (loop,) = loops = named(function, "for")
    widen_long_loops(function, loops)
    verify(function)
    assert str(loop.iterations.type) == dtype
    assert computed(function, np.zeros(1, "i4"), True, 0, 5) == [10]


WAITING = """
    kernel k(%flag: pointer<int32>, %data: pointer<int32>, %live: int1):
      %zero: int32 = constant value=0
      %last = while %zero
        region(%unread: int32):
          %seen = load %flag, %live, %zero, cache='cv'
          %goes_on = eq %seen, %zero
          yield %goes_on
        region(%replaced: int32):
          %value = load %data, %live, %zero, cache='cv'
          yield %value
      store %data, %live, %last
"""


@pytest.mark.parametrize("cache, polls", [("cv", True), ("cg", True), ("ca", False)])
def test_only_an_uncached_load_that_ends_its_loop_becomes_volatile(cache, polls):
    function = verified(edited(WAITING, ("'cv'", repr(cache))))
    mark_polling_loads(function)
    verify(function)
    assert [load.attrs.get("volatile", False) for load in named(function, "load")] == [polls, False]
