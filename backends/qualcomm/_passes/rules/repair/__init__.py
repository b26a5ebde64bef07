"""Other forms of an operator. They know no fault: repair tries each, and a plan asks for them by name."""
