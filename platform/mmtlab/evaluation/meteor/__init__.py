"""Meteor 1.5 (Denkowski and Lavie, 2014), with the scores of its Java release."""
