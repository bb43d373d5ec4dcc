"""The experiments of Cundy (2017), chapter 5."""
