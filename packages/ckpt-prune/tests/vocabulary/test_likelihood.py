from ckpt_prune.vocabulary.likelihood import likeliest


def test_the_rows_language_and_case_outweigh_a_small_difference_in_score():
    texts = dict(enumerate(["thing", "ringing", "bank", "zwyczaj", "bring", "BANK", "q"]))
    chances = {3: -9.0, 4: -9.5, 5: -11.0, 6: -2.0}
    assert likeliest(texts, chances, used=[])[:2] == [6, 3]
    ranked = likeliest(texts, chances, used=[0, 1, 2])
    assert (ranked[0], ranked[-1]) == (6, 3)
