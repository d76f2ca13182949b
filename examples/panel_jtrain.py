"""Do grants raise the hours of job training? A panel of 157 firms, with gaps (Holzer et al. 1993).

Run it to print the table and to write panel_jtrain.tex, a whole document, in the current directory.
"""

from pathlib import Path

import smmissing as smm

firms = smm.datasets.load("jtrain")
print(smm.describe(firms))

panel = {"panel": ("fcode", "year"), "groups": "fcode"}
pooled = smm.ols("hrsemp ~ grant + lemploy | year", firms, **panel)
within = smm.ols("hrsemp ~ grant + lemploy | fcode + year", firms, **panel)
lagged = smm.ols("hrsemp ~ grant + lag(grant) + lemploy | fcode + year", firms, **panel)
fits = {
    "(1)": pooled.fit("cc"),
    "(2)": within.fit("cc"),
    "(3)": within.fit("mi", m=20, rng=0),
    "(4)": lagged.fit("mi", m=20, rng=0),
}

labels = {"grant": "Grant", "lag(grant)": "Grant last year", "lemploy": "Log employees"}
table = smm.compare(
    fits,
    terms=labels,
    statistics={
        "fcode fixed effects": "Firm effects",
        "year fixed effects": "Year effects",
        "Rows used": "Observations",
        "Clusters": "Firms",
        "Within R²": "Within R²",
        "Standard errors": "Standard errors",
    },
    rows={"Imputed": lambda fit: fit.method == "mi"},
    stars=True,
    decimals=2,
)
print(table)

body = table.as_latex("tab:training", caption="Grants and hours of training per employee", booktabs=True)
lines = [r"\documentclass{article}", r"\usepackage{booktabs}", r"\begin{document}", body, r"\end{document}"]
Path("panel_jtrain.tex").write_text("\n".join(lines), "utf-8")
