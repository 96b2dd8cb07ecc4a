//! Stories and seeded simulations.
