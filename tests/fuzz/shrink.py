"""Makes a failing kernel smaller, by giving as many decisions as possible their simplest option."""


def shrink(generate, still_fails, attempts=300):
    """`generate(plain=...)` gives a case and its decisions. Every attempt is a well-typed kernel."""
    plain, tried = frozenset(), set()
    case, fancy = generate(plain=plain)
    improved = True
    while improved:
        improved = False
        for place in sorted(fancy, key=lambda place: (len(place), [-step for step in place])):
            smaller, decisions = generate(plain=plain | {place})
            if place not in fancy or len(decisions) >= len(fancy) or str(smaller) in tried or len(tried) >= attempts:
                continue
            if smaller != case:
                tried.add(str(smaller))
            if smaller == case or still_fails(smaller):
                plain, case, fancy, improved = plain | {place}, smaller, decisions, True
    return case
