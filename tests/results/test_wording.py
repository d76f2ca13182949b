import pytest

import smmissing as smm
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


def test_a_summary_prints_plain_labels_and_keeps_the_stored_ones():
    data = smm.datasets.load("airquality").assign(hot=lambda d: d.Temp > 80)
    result = smm.logit("hot ~ Solar_R + Wind", data).fit(m=3, rng=0)
    text = result.summary().as_markdown()
    for words in ("robust (HC3)", "MCMC thinning", "Imputation model for Solar", "fraction of missing"):
        assert words in text
    assert "Sweeps" not in text + str(result.imputations)
    assert result.cov_type == "HC3" and "Sweeps between imputations" in result.description.statistics
    assert "Model for Solar_R" in result.description.helpers

    def tipping(term):
        return smm.tipping_point(result, term, "Solar_R", grid=[0, 50]).summary().as_markdown()

    assert "log odds ratio" in tipping("Wind")
    assert "log odds ratio" not in tipping(lambda fit: fit.get_margeff(variables="Wind"))
