from firesteel.artifact.digests import code_digest


def test_code_that_differs_only_in_a_constant_slice_has_another_digest():
    """From Python 3.14, the compiler makes such constants of `x[1:2]`."""
    code = compile("x[0.5]", "<test>", "eval")
    constants = slice(1, 2), slice(1, 3), (slice(1, 2), 0), (slice(1, 3), 0)
    codes = [code.replace(co_consts=(constant,)) for constant in constants]
    assert len(set(map(code_digest, codes))) == len(codes)
