# A hardware driver's rings, between two emulated cards.
cards e1000
carries 0
