# Rscript peers.R JOB FORMULA DATA: print the job's CPU seconds; for jags, those per effective draw.
arguments <- commandArgs(trailingOnly = TRUE)
formula <- as.formula(arguments[2])
data <- read.csv(arguments[3], na.strings = "", stringsAsFactors = TRUE)
used <- data[all.vars(formula)]
fit_each <- function(completed) lapply(completed, function(d) vcov(glm(formula, binomial, d)))

joint_model <- "model {
  for (i in 1:n) {
    x1[i] ~ dnorm(inprod(Z[i, ], a1), t1)
    x2[i] ~ dnorm(inprod(Z[i, ], a2) + c2 * x1[i], t2)
    b[i] ~ dbern(ilogit(inprod(Z[i, ], a3) + c3[1] * x1[i] + c3[2] * x2[i]))
    odds[i, 1] <- 1
    for (k in 1:3) {
      odds[i, k + 1] <- exp(inprod(Z[i, ], a4[, k]) + c4[1, k] * x1[i] + c4[2, k] * x2[i] + c4[3, k] * b[i])
    }
    g[i] ~ dcat(odds[i, ])
    y[i] ~ dbern(ilogit(inprod(Z[i, ], beta[1:7]) + (beta[8] + beta[9] * Z[i, 2]) * x1[i]
      + beta[10] * x2[i] + beta[11] * b[i] + level[g[i]]))
  }
  level[1] <- 0
  for (k in 1:3) {
    level[k + 1] <- beta[11 + k]
    for (j in 1:7) { a4[j, k] ~ dnorm(0, 0.1) }
    for (j in 1:3) { c4[j, k] ~ dnorm(0, 0.1) }
  }
  for (j in 1:14) { beta[j] ~ dnorm(0, 0.1) }
  for (j in 1:7) { a1[j] ~ dnorm(0, 0.1); a2[j] ~ dnorm(0, 0.1); a3[j] ~ dnorm(0, 0.1) }
  for (j in 1:2) { c3[j] ~ dnorm(0, 0.1) }
  c2 ~ dnorm(0, 0.1); t1 ~ dgamma(0.01, 0.01); t2 ~ dgamma(0.01, 0.01)
}"

jobs <- list(
  mice = function() {
    imputed <- mice::mice(used, m = 20, maxit = 10, method = "pmm", printFlag = FALSE)
    mice::pool(lapply(mice::complete(imputed, "all"), function(d) glm(formula, binomial, d)))
  },
  mice_once = function() mice::mice(used, m = 1, printFlag = FALSE),
  smcfcs = function() {
    method <- c(x1 = "norm", x2 = "norm", b = "logreg", g = "mlogit")[names(used)]
    method <- unname(ifelse(is.na(method), "", method))
    fit_each(smcfcs::smcfcs(used, "logistic", arguments[2], method, m = 20, numit = 10)$impDatasets)
  },
  Amelia = function() fit_each(Amelia::amelia(used, m = 20, noms = c("b", "g"), p2s = 0)$imputations),
  lavaan = function() lavaan::vcov(lavaan::sem(arguments[2], used, missing = "fiml.x", fixed.x = FALSE)),
  nlme = function() {
    data$index <- data$visit + 1
    nlme::gls(
      formula, na.omit(data), nlme::corSymm(form = ~ index | id), nlme::varIdent(form = ~ 1 | index)
    )
  },
  rjags = function() {
    given <- with(used, list(
      n = length(y), Z = cbind(1, s1, s2, z1, z2, z3, z4), x1 = x1, x2 = x2, b = b, g = as.integer(g), y = y
    ))
    model <- rjags::jags.model(textConnection(joint_model), given, n.adapt = 100, quiet = TRUE)
    min(coda::effectiveSize(rjags::coda.samples(model, "beta", 1000, progress.bar = "none")))
  }
)

set.seed(1)
invisible(suppressMessages(loadNamespace(sub("_.*", "", arguments[1]))))
seconds <- sum(system.time(capture.output(output <- jobs[[arguments[1]]]()))[1:2])
cat("\n", if (arguments[1] == "rjags") seconds / output else seconds, "\n")
