# Writes pbc_survival.json, with survival 3.5-3. Run it from the project root.
library(survival); library(jsonlite); options(digits=10)
d <- read.csv("smmissing/datasets/pbc.csv"); d$died <- 1*(d$status==2); d$months <- ceiling(d$time/90); d$w <- 1 + (d$id %% 4); d$entry <- floor(d$months * (d$id %% 5) / 6)
o <- list()
f <- coxph(Surv(months,died)~age+log(bili)+factor(edema)+strata(sex), d)
o$zph <- cox.zph(f)$table[,1]; o$zph_log <- cox.zph(f,"log")$table[,1]
o$concordance <- c(concordance(f)$concordance, sqrt(concordance(f)$var))
o$llf <- f$loglik[2]
s <- summary(survfit(f, data.frame(age=50,bili=2,edema=0,sex="f")), times=c(10,20,40), rmean=40)
o$survival <- s$surv; o$survival_se <- s$std.err; o$rmst <- s$table["rmean"]
n <- d; n$bili <- 2; s <- summary(survfit(f, n), times=c(10,20,40)); o$standardised <- tapply(s$surv, s$time, mean)
f <- coxph(Surv(entry,months,died)~age+log(bili)+strata(sex), d, weights=w, cluster=id, robust=TRUE)
o$weighted <- c(coef(f), sqrt(diag(vcov(f)))); o$weighted_concordance <- concordance(f)$concordance
k <- summary(survfit(Surv(months,died)~hepato,d), times=c(10,20,40), rmean=40)
o$km <- k$surv; o$km_se <- k$std.err; o$km_rmst <- k$table[,"rmean"]; o$km_rmst_se <- k$table[,"se(rmean)"]
o$km_low <- summary(survfit(Surv(months,died)~hepato,d,conf.type="log-log"), times=c(10,20,40))$lower
k <- summary(survfit(Surv(months,factor(status))~hepato,d), times=c(10,20,40))
o$aj <- k$pstate[,3]; o$aj_se <- k$std.err[,3]
f <- coxph(Surv(time,factor(status))~age+log(bili), d, id=id, ties="breslow")
o$cif <- summary(survfit(f, data.frame(age=50,bili=2)), times=c(1000,2000,3000))$pstate[,1,3]
g <- finegray(Surv(time,factor(status))~., d, etype="2"); f <- coxph(Surv(fgstart,fgstop,fgstatus)~age+log(bili), g, weights=fgwt, cluster=id, ties="breslow")
o$fine_gray <- c(coef(f), sqrt(diag(vcov(f)))); o$fine_gray_cif <- 1-summary(survfit(f, data.frame(age=50,bili=2)), times=c(1000,2000,3000))$surv
for (x in c("exponential","loglogistic","weibull")) { f <- survreg(Surv(time,died)~age+log(bili), d, dist=x); o[[x]] <- c(coef(f), f$loglik[2], sqrt(diag(vcov(f))), predict(f, data.frame(age=50,bili=2), type="quantile", p=.5), concordance(f)$concordance) }
cat(toJSON(lapply(o, function(x) signif(as.numeric(x),8)), digits=NA))
