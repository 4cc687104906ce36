//! The optimizers and loss scaling, through a session.

mod accumulation;
mod loss_scaling;
mod model;
mod state;
mod trajectories;
