import pytest

from smmissing.results.wording import in_words


@pytest.mark.parametrize(
    ("label", "exact", "words"),
    [
        (
            "Model for chol",
            "flexible errors on the log scale, given age + C(stage) + bili + curve(bili) + "
            "I(center(age) * (stage == 4)); random intercepts",
            "non-normal errors on the log scale, given age, stage, bili (nonlinear) and the interaction of "
            "age by stage; random intercepts",
        ),
        (
            "Dropout model",
            "logit, previous(y) + I(a + b) + bs(x, df=4) + curve(previous(y)), shrunk",
            "logit, given previous y (nonlinear), I(a + b) and bs(x, df=4), with a shrinkage penalty",
        ),
        ("Response model", "logit, 1", "logit, given a constant"),
        ("Model for x", "normal, given shrunk", "normal, given shrunk"),
        ("Subpopulation", "a + b, c", "a + b, c"),
    ],
)
def test_terms_become_a_list_of_variables(label, exact, words):
    assert in_words(label, exact) == words
