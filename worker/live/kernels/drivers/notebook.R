# Runs cells as a notebook does. Each visible value is a display, as is each plot.
token <- commandArgs(TRUE)[1]
count <- 0L
plots <- file.path(tempdir(), "plots")
devices <- integer()
options(warn = 1, device = function(...) {
  dir.create(plots, showWarnings = FALSE, recursive = TRUE)
  grDevices::png(file.path(plots, sprintf("%04d-%%04d.png", length(devices))), width = 840, height = 840, res = 120)
  devices <<- c(devices, grDevices::dev.cur())
})

# The JSON is all ASCII, so that a frame can end anywhere.
quoted <- function(text) {
  codes <- utf8ToInt(iconv(enc2utf8(paste(text, collapse = "\n")), "UTF-8", "UTF-8", sub = "?"))
  letters <- sprintf("\\u%04x", codes)
  plain <- codes >= 32 & codes < 127 & codes != 34 & codes != 92
  letters[plain] <- intToUtf8(codes[plain], multiple = TRUE)
  far <- codes > 0xffff
  letters[far] <- sprintf("\\u%04x\\u%04x", 0xd7c0 + codes[far] %/% 1024, 0xdc00 + codes[far] %% 1024)
  paste0('"', paste(letters, collapse = ""), '"')
}

send <- function(kind, ..., to = stdout()) {
  fields <- c(...)
  body <- paste0("{", paste(sprintf('"%s":%s', names(fields), fields), collapse = ","), "}")
  starts <- seq(1, nchar(body), by = 4000)
  for (start in starts) {
    last <- start == max(starts)
    cat(paste0("\x1e", token, if (start == 1) kind else "+", substr(body, start, start + 3999), if (last) "\n" else "\x1f"), file = to)
    flush(to)
  }
}

base64 <- function(bytes) {
  padding <- -length(bytes) %% 3
  groups <- colSums(matrix(c(as.integer(bytes), integer(padding)), 3) * c(65536, 256, 1))
  digits <- c(LETTERS, letters, 0:9, "+", "/")[rbind(groups %/% 262144, groups %/% 4096, groups %/% 64, groups) %% 64 + 1]
  paste(c(digits[seq_len(length(digits) - padding)], rep("=", padding)), collapse = "")
}

show_plots <- function() {
  for (device in intersect(devices, grDevices::dev.list())) grDevices::dev.off(device)
  devices <<- integer()
  for (file in list.files(plots, full.names = TRUE)) {
    send("D", "image/png" = paste0('"', base64(readBin(file, "raw", file.size(file))), '"'), "text/plain" = '"<plot>"')
    unlink(file)
  }
}

unhex <- function(word) {
  if (word == "x") return("")
  at <- seq(2, nchar(word), by = 2)
  text <- rawToChar(as.raw(strtoi(substring(word, at, at + 1), 16)))
  Encoding(text) <- "UTF-8"
  text
}

cpu_ms <- function() sprintf("%.0f", 1000 * sum(proc.time()[c(1, 2, 4, 5)], na.rm = TRUE))

evaluate <- function(code) {
  expressions <- parse(text = code, keep.source = FALSE)
  for (i in seq_along(expressions)) {
    outcome <- withVisible(eval(expressions[[i]], globalenv()))
    text <- if (outcome$visible) utils::capture.output(print(outcome$value))
    if (length(text)) send(if (i == length(expressions)) "V" else "D", "text/plain" = quoted(text))
  }
}

failure <- function(name, value) c(exit = 1, name = quoted(name), value = quoted(value), traceback = quoted(paste0(name, ": ", value, "\n")))

run <- function(seed, dir, code, env) {
  if (nzchar(dir) && inherits(try(setwd(dir), silent = TRUE), "try-error")) return(c(refused = '"R cannot change to it"'))
  count <<- count + 1L
  if (seed != "0") set.seed(as.numeric(seed) %% .Machine$integer.max)
  before <- if (length(env)) Sys.getenv(names(env), NA, names = TRUE)
  if (length(env)) do.call(Sys.setenv, as.list(env))
  on.exit(for (name in names(env)) {
    if (Sys.getenv(name) != env[[name]]) next
    if (is.na(before[[name]])) Sys.unsetenv(name) else do.call(Sys.setenv, as.list(before[name]))
  })
  tryCatch(
    {
      evaluate(code)
      c(exit = 0)
    },
    error = function(error) failure(class(error)[1], conditionMessage(error)),
    interrupt = function(...) failure("interrupt", "the cell was interrupted")
  )
}

serve <- function(line) {
  words <- strsplit(line, " ", fixed = TRUE)[[1]]
  if (words[1] == "hello") {
    send("B", id = quoted(words[2]), to = stderr())
    send("B", id = quoted(words[2]), count = count + 1L, pid = Sys.getpid(), cpu_ms = cpu_ms(), before = quoted(list.files("/proc", "^[0-9]+$")))
    return()
  }
  texts <- vapply(words[-(1:2)], unhex, "", USE.NAMES = FALSE)
  pairs <- matrix(texts[-(1:3)], 2)
  end <- run(words[2], texts[1], texts[3], stats::setNames(pairs[2, ], pairs[1, ]))
  suspendInterrupts({
    while (sink.number()) sink()
    sink(type = "message")
    try(show_plots())
    send("E", exit = 0, to = stderr())
    send("E", end, cpu_ms = cpu_ms())
  })
}

repeat {
  tryCatch(
    {
      line <- readLines(requests, 1)
      if (!length(line)) quit("no")
      serve(line)
    },
    interrupt = function(...) NULL
  )
}
