#!/bin/sh
set -eu
cat >>/etc/R/Rprofile.site <<'END'

# R leaves out a library that does not exist, and a script cannot be asked whether to make one.
setHook(packageEvent("utils", "onLoad"), function(...) local({
    install <- utils::install.packages
    body(install) <- call("{", quote(if (missing(lib) && file.access(.libPaths()[1], 2) != 0) {
        dir.create(Sys.getenv("R_LIBS_USER"), showWarnings = FALSE, recursive = TRUE)
        .libPaths(c(Sys.getenv("R_LIBS_USER"), .libPaths()))
    }), body(install))
    unlockBinding("install.packages", asNamespace("utils"))
    assign("install.packages", install, asNamespace("utils"))
}))
END

echo "stage: checking"
Rscript -e 'library(MASS); png(tempfile()); plot(1:2); invisible(dev.off())'
