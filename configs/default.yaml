# Every setting at its default: tune until gains stop. docs/commands.md lists the keys.
