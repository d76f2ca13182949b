# Rscript peers.R PACKAGE FORMULA DATA FITS: impute x five times in each data set, fit by lm, and pool.
arguments <- commandArgs(trailingOnly = TRUE)
formula <- as.formula(arguments[2])

impute <- list(
  # With one incomplete variable, one sweep is all that mice needs.
  mice = function(d) mice::complete(mice::mice(d, m = 5, maxit = 1, printFlag = FALSE), "all"),
  smcfcs = function(d) {
    smcfcs::smcfcs(d, "lm", arguments[2], method = c("", "norm", "", ""), m = 5, numit = 5)$impDatasets
  }
)[[arguments[1]]]

analyse <- function(d) {
  seed <- d$seed[1]
  set.seed(seed)
  fits <- lapply(impute(d[c("y", "x", "z", "b")]), function(completed) lm(formula, completed))
  estimates <- sapply(fits, coef)
  variances <- sapply(fits, function(fit) diag(vcov(fit)))
  pooled <- sapply(rownames(estimates), function(term) {
    p <- mice::pool.scalar(estimates[term, ], variances[term, ], n = nrow(d), k = nrow(estimates))
    c(p$qbar, sqrt(p$t), p$qbar + c(-1, 1) * qt(0.975, p$df) * sqrt(p$t))
  })
  data.frame(seed, term = colnames(pooled), t(pooled))
}

data <- read.csv(arguments[3])
write.csv(do.call(rbind, lapply(split(data, data$seed), analyse)), arguments[4], row.names = FALSE)
