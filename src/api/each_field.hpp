// Macros for the files that expand `LATENTA_FIELDS(Struct, first, second, ...)` from fields.def.
#pragma once

/// Expands to `action(name)` for each of up to 64 names.
#define LATENTA_FOR_EACH(action, ...) LATENTA_RESCAN(LATENTA_FIRST(action, __VA_ARGS__))

// A macro cannot expand itself, so each step leaves the next one for a later scan.
#define LATENTA_FIRST(action, name, ...) \
  action(name) __VA_OPT__(LATENTA_REST LATENTA_PARENTHESES(action, __VA_ARGS__))
#define LATENTA_REST() LATENTA_FIRST
#define LATENTA_PARENTHESES ()
#define LATENTA_RESCAN(...) LATENTA_SCAN16(LATENTA_SCAN16(LATENTA_SCAN16(__VA_ARGS__)))
#define LATENTA_SCAN16(...) LATENTA_SCAN4(LATENTA_SCAN4(LATENTA_SCAN4(LATENTA_SCAN4(__VA_ARGS__))))
#define LATENTA_SCAN4(...) LATENTA_SCAN(LATENTA_SCAN(LATENTA_SCAN(LATENTA_SCAN(__VA_ARGS__))))
#define LATENTA_SCAN(...) __VA_ARGS__
