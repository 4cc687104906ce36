//! The tiles, and the only two ways on and off them: the exchange, and the link to the host.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use poptorch_primitive::Layout;
use poptorch_program::VariableId;
use poptorch_program::ipu::{Mapping, TileProgram};
use poptorch_tensor::{Tensor, TensorError};

use super::Counts;
use super::directory::{Directory, Stretch};
use super::tile::{Stamp, Tile};

#[derive(Debug)]
pub(super) struct Machine {
    program: Arc<TileProgram>,
    tiles: Vec<Tile>,
    /// By variable, while it is alive.
    allocations: Vec<Option<Arc<Allocation>>>,
    /// The allocations of each stash, of which the present micro-batch's is also the variable's.
    stashes: Vec<(VariableId, Vec<Arc<Allocation>>)>,
    /// By variable and place in its ring.
    off_chip: HashMap<(VariableId, usize), Tensor>,
    micro_batch: usize,
    directories: HashMap<Mapping, Arc<Directory>>,
    /// Marks what the present step writes.
    stamp: Stamp,
    exchange_bytes: u64,
}

#[derive(Debug)]
struct Allocation {
    directory: Arc<Directory>,
    /// The tile and the address of each share.
    homes: Vec<(usize, usize)>,
    element_size: usize,
}

/// Some elements of a live variable, in the order of a dense buffer.
pub(super) struct Selection {
    pub(super) variable: VariableId,
    allocation: Arc<Allocation>,
    stretches: Vec<Stretch>,
}

/// Elements at an address on a tile, and their bytes in the buffer.
struct Piece {
    tile: usize,
    address: usize,
    elements: Range<usize>,
    bytes: Range<usize>,
}

impl Selection {
    pub(super) fn is_on(&self, tile: usize) -> bool {
        self.stretches.iter().all(|stretch| self.allocation.homes[stretch.share].0 == tile)
    }

    /// Visits every piece, and says whether each visit went well.
    fn all(&self, mut visit: impl FnMut(Piece) -> bool) -> bool {
        let (mut end, mut is_well) = (0, true);
        for &Stretch { share, offset, length } in &self.stretches {
            let ((tile, address), start) = (self.allocation.homes[share], end);
            end += length * self.allocation.element_size;
            is_well &= visit(Piece { tile, address, elements: offset..offset + length, bytes: start..end });
        }
        is_well
    }

    /// Reads from the one tile that [holds it all](Self::is_on). False if an element was never written.
    pub(super) fn read_in_place(&self, tile: &Tile, to: &mut [u8]) -> bool {
        self.all(|piece| tile.share(piece.address).read(piece.elements, &mut to[piece.bytes]))
    }

    /// Writes to the one tile that holds it all. False if an element had this stamp already.
    fn write_in_place(&self, tile: &mut Tile, from: &[u8], stamp: Stamp) -> bool {
        self.all(|piece| tile.share_mut(piece.address).write(piece.elements, &from[piece.bytes], stamp))
    }
}

impl Machine {
    const FIRST_STAMP: Stamp = 1;

    pub(super) fn new(program: Arc<TileProgram>) -> Self {
        let tiles = (0..program.target().tiles()).map(|_| Tile::default()).collect();
        let allocations = vec![None; program.variables().len()];
        let (stashes, off_chip, micro_batch, directories, exchange_bytes) = Default::default();
        Self {
            program,
            tiles,
            allocations,
            stashes,
            off_chip,
            micro_batch,
            directories,
            stamp: Self::FIRST_STAMP,
            exchange_bytes,
        }
    }

    /// Gives memory to each value of a variable that is always alive.
    pub(super) fn keep(&mut self, id: VariableId) -> Result<(), TensorError> {
        let mut ring = Vec::new();
        for _ in 0..self.program.variable(id).depth {
            self.allocate(id)?;
            ring.extend(self.allocations[id.index()].clone());
        }
        self.stashes.extend((ring.len() > 1).then_some((id, ring)));
        Ok(())
    }

    /// Has every stash show the value of this micro-batch.
    pub(super) fn turn_to(&mut self, micro_batch: usize) {
        self.micro_batch = micro_batch;
        for (id, ring) in &self.stashes {
            self.allocations[id.index()] = Some(Arc::clone(&ring[micro_batch % ring.len()]));
        }
    }

    pub(super) fn fetch(&self, id: VariableId) -> Option<&Tensor> {
        self.off_chip.get(&(id, self.micro_batch % self.program.variable(id).depth))
    }

    pub(super) fn evict(&mut self, id: VariableId, value: Tensor) {
        self.off_chip.insert((id, self.micro_batch % self.program.variable(id).depth), value);
    }

    pub(super) fn allocate(&mut self, id: VariableId) -> Result<(), TensorError> {
        let (variable, tiles) = (self.program.variable(id), &mut self.tiles);
        let directory = self.directories.entry(variable.mapping.clone());
        let directory = Arc::clone(directory.or_insert_with(|| Directory::new(&variable.mapping, tiles.len()).into()));
        let (mut homes, element_size) = (Vec::new(), variable.ty.dtype.size());
        for &(tile, elements) in &directory.shares {
            let Some(address) = tiles[tile].allocate(elements, element_size) else {
                homes.into_iter().for_each(|(tile, address): (usize, _)| tiles[tile].free(address));
                return Err(TensorError::TooLarge { ty: variable.ty.clone() });
            };
            homes.push((tile, address));
        }
        self.allocations[id.index()] = Some(Arc::new(Allocation { directory, homes, element_size }));
        Ok(())
    }

    pub(super) fn free(&mut self, id: VariableId) {
        if let Some(allocation) = self.allocations[id.index()].take() {
            allocation.homes.iter().for_each(|&(tile, address)| self.tiles[tile].free(address));
        }
    }

    pub(super) fn program(&self) -> &TileProgram {
        &self.program
    }

    pub(super) fn tile(&mut self, tile: usize) -> &mut Tile {
        &mut self.tiles[tile]
    }

    /// The elements of `variable` that `layout` picks, moved on by `shift`, with the axes in `order`.
    pub(super) fn select(&self, variable: VariableId, layout: &Layout, shift: usize, order: &[usize]) -> Selection {
        let allocation = self.allocations[variable.index()].clone().expect("a variable lives while steps use it");
        Selection { variable, stretches: allocation.directory.locate(layout, shift, order), allocation }
    }

    /// Frees the operand buffers, and lets every element be written again.
    pub(super) fn end_step(&mut self) {
        self.tiles.iter_mut().for_each(Tile::end_step);
        if self.stamp == Stamp::MAX {
            self.tiles.iter_mut().for_each(|tile| tile.restamp(Self::FIRST_STAMP));
            self.stamp = Self::FIRST_STAMP;
        }
        self.stamp += 1;
    }

    /// The exchange into a buffer on the tile `receiver`. False if an element was never written.
    pub(super) fn receive(&mut self, receiver: usize, selection: &Selection, buffer: &mut [u8]) -> bool {
        selection.all(|Piece { tile, address, elements, bytes }| {
            self.exchange_bytes += if tile == receiver { 0 } else { bytes.len() as u64 };
            self.tiles[tile].share(address).read(elements, &mut buffer[bytes])
        })
    }

    /// The exchange out of a buffer on the tile `sender`. False if this step has written an element already.
    pub(super) fn send(&mut self, sender: usize, selection: &Selection, buffer: &[u8]) -> bool {
        selection.all(|Piece { tile, address, elements, bytes }| {
            self.exchange_bytes += if tile == sender { 0 } else { bytes.len() as u64 };
            self.tiles[tile].share_mut(address).write(elements, &buffer[bytes], self.stamp)
        })
    }

    /// A vertex's write to its own tile. False if this step has written an element already.
    pub(super) fn write_in_place(&mut self, tile: usize, selection: &Selection, from: &[u8]) -> bool {
        selection.write_in_place(&mut self.tiles[tile], from, self.stamp)
    }

    /// Streams to the host. False if an element was never written.
    pub(super) fn download(&self, selection: &Selection, to: &mut [u8]) -> bool {
        selection.all(|piece| self.tiles[piece.tile].share(piece.address).read(piece.elements, &mut to[piece.bytes]))
    }

    /// Streams from the host. False if this step has written an element already.
    pub(super) fn upload(&mut self, selection: &Selection, from: &[u8]) -> bool {
        selection.all(|Piece { tile, address, elements, bytes }| {
            self.tiles[tile].share_mut(address).write(elements, &from[bytes], self.stamp)
        })
    }

    /// Streams a whole variable from the host, as a step of its own.
    pub(super) fn fill(&mut self, variable: VariableId, from: &[u8]) {
        self.upload(&self.whole(variable), from);
        self.end_step();
    }

    /// Streams a whole variable to the host. `None` if an element was never written.
    pub(super) fn contents(&self, variable: VariableId) -> Result<Option<Tensor>, TensorError> {
        let mut value = Tensor::zeros(self.program.variable(variable).ty.clone())?;
        Ok(self.download(&self.whole(variable), value.bytes_mut()).then_some(value))
    }

    pub(super) fn counts(&self) -> Counts {
        let data_bytes = self.tiles.iter().map(|tile| tile.peak_bytes() as u64).collect();
        Counts { exchange_bytes: self.exchange_bytes, data_bytes, pipeline_steps: 0 }
    }

    pub(super) fn reset_counts(&mut self) {
        self.exchange_bytes = 0;
        self.tiles.iter_mut().for_each(Tile::reset_peak);
    }

    fn whole(&self, variable: VariableId) -> Selection {
        self.select(variable, &Layout::row_major(&[self.program.variable(variable).ty.shape.elements()]), 0, &[0])
    }
}
