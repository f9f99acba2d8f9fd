mod formats;
mod locations;
