"""What the cases in tests/cases share. All of it runs inside a throwaway guest; see docs/testing.md."""
