"""Date parsing, calendars, frequency inference and the regular time grid."""
