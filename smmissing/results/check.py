"""What `Results.check` found."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd
from scipy import special

from smmissing.results import layout
from smmissing.results.records import Table

if TYPE_CHECKING:
    from smmissing.results.base import Results
    from smmissing.results.summary import Summary

#: In standard errors. A smaller bias takes under three points from a 95% interval's coverage.
NOTABLE_SHIFT = 0.5


class Check:
    """How far each coefficient moved when more values were hidden.

    Attributes
    ----------
    moves : DataFrame
        Each repeat's estimates, less the original ones.
    shift, noise : Series
        The mean move, and its standard deviation if the method is unbiased; both in standard errors.
    pvalues : Series
        Of each shift, multiplied by the number of coefficients (Bonferroni).
    flagged : list of str
        The coefficients that moved by over half a standard error, with a p-value below 0.05.
    others : DataFrame
        The estimates of the other methods, with their defaults.
    """

    def __init__(
        self,
        result: Results,
        moves: pd.DataFrame,
        noise: pd.Series,
        hidden: float,
        others: pd.DataFrame,
        seed: int,
    ) -> None:
        self._params, self._description, self._hidden = result.params, result.description, hidden
        self.moves, self.others, self.seed = moves, others, seed
        self.shift, self.noise = moves.mean() / result.bse, noise / result.bse
        tails = special.stdtr(len(moves) - 1, -(self.shift / self.noise).abs().fillna(0))
        self.pvalues = (2 * len(noise) * tails).clip(upper=1)
        self.flagged = list(noise.index[(self.pvalues < 0.05) & (self.shift.abs() > NOTABLE_SHIFT)])

    def to_frame(self) -> pd.DataFrame:
        """The columns estimate, shift, noise, p_value and flagged, and then each other method's estimate."""
        own = {"estimate": self._params, "shift": self.shift, "noise": self.noise, "p_value": self.pvalues}
        return pd.DataFrame(own).assign(flagged=self._params.index.isin(self.flagged)).join(self.others)

    def summary(self) -> Summary:
        """The table, the verdict, and what the check cannot test."""
        from smmissing.results.summary import Summary

        frame = self.to_frame().rename(columns={"p_value": "adjusted p"})
        frame["flagged"] = frame.flagged.map({True: "yes", False: ""})
        verdict = (
            f"These moved by more than chance allows: {', '.join(self.flagged)}. The values that really are "
            "missing are likely to bias them in the same direction. Add auxiliary variables, use richer "
            "models for the missing values, or compare another method."
            if self.flagged
            else "No coefficient moved by more than half a standard error and more than chance allows."
        )
        notes = [
            verdict,
            f"In each of {len(self.moves)} repeats (seed {self.seed}), {self._hidden:.0%} of the incomplete "
            "columns' observed values were hidden, in the patterns of similar rows, and the fit was made "
            "again. The shift is the mean change, and the noise is its standard deviation by chance; both "
            "are in standard errors. The last columns are other methods' estimates on the original data.",
            "This cannot test whether values are missing at random, since the hidden ones are so by design; "
            "that needs a sensitivity analysis. Nor can it test the formula, the models' extrapolation to "
            "values that were never observed, or a bias of less than about three times the noise.",
        ]
        return Summary(f"Check. {layout.title(self._description)}", [Table(frame)], notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
