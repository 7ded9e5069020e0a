// SPDX-License-Identifier: MIT
// Finds the functions, jump tables and references of a kernel module, and writes them as JSON.
// Its one argument is the file to write. It does its own analysis, so import with -noanalysis.
// @category Kofferdam

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import ghidra.app.script.GhidraScript;
import ghidra.program.model.address.Address;
import ghidra.program.model.listing.Function;
import ghidra.program.model.listing.Instruction;
import ghidra.program.model.mem.MemoryBlock;
import ghidra.program.model.reloc.Relocation;
import ghidra.program.model.symbol.Reference;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Set;

public class RecoverModule extends GhidraScript {
    private static final int FORMAT = 1;
    private static final int R_X86_64_64 = 1;
    private static final String IMPORTS = "EXTERNAL";
    // They are slow, or take a WARN for the end of a function.
    private static final List<String> UNWANTED = List.of(
        "Call Convention ID", "DWARF", "Decompiler Parameter ID", "Demangler GNU",
        "Non-Returning Functions - Discovered", "Shared Return Calls", "Stack");
    // These list code without making it a function.
    private static final Set<String> TABLES = Set.of(
        ".parainstructions", "__patchable_function_entries", "__mcount_loc");

    @Override
    protected void run() throws Exception {
        for (String analyzer : UNWANTED) {
            if (getCurrentAnalysisOptionsAndValues(currentProgram).containsKey(analyzer)) {
                setAnalysisOption(currentProgram, analyzer, "false");
            }
        }
        disassembleAll();
        startAtTracingCalls();
        analyzeAll(currentProgram);
        startAtPointers();
        monitor.checkCancelled();

        JsonObject result = new JsonObject();
        result.addProperty("format", FORMAT);
        result.addProperty("sha256", currentProgram.getExecutableSHA256());
        result.add("functions", functions());
        describeReferences(result);
        // Only a run that has got this far leaves a file.
        Files.writeString(Path.of(getScriptArgs()[0]), result.toString());
    }

    private boolean isCode(Address address) {
        MemoryBlock block = getMemoryBlock(address);
        return block != null && block.isExecute() && !block.getName().equals(IMPORTS);
    }

    /** Side tables lead to much that no branch does, and kernel code holds no data. */
    private void disassembleAll() throws Exception {
        for (MemoryBlock block : getMemoryBlocks()) {
            Address at = block.getStart();
            while (isCode(block.getStart()) && block.contains(at)) {
                monitor.checkCancelled();
                if (getInstructionContaining(at) == null) {
                    disassemble(at);
                }
                Instruction found = getInstructionContaining(at);
                at = (found == null ? at : found.getMaxAddress()).next();
            }
        }
    }

    private List<Instruction> instructions() {
        List<Instruction> all = new ArrayList<>();
        currentProgram.getListing().getInstructions(true).forEach(all::add);
        all.removeIf(instruction -> !isCode(instruction.getAddress()));
        return all;
    }

    private void startFunction(Address address) {
        if (getFunctionAt(address) == null) {
            createFunction(address, null);
        }
    }

    /** A function that can be traced begins by calling __fentry__, after any endbr64. */
    private void startAtTracingCalls() {
        for (Instruction instruction : instructions()) {
            for (Address target : instruction.getFlows()) {
                if (getSymbolAt(target) != null && getSymbolAt(target).getName().equals("__fentry__")) {
                    Instruction before = getInstructionBefore(instruction);
                    boolean marked = before != null && before.getMnemonicString().equals("ENDBR64")
                        && before.getMaxAddress().next().equals(instruction.getAddress());
                    startFunction((marked ? before : instruction).getAddress());
                }
            }
        }
    }

    /** What data points to is a function, unless a switch jumps there. */
    private void startAtPointers() throws Exception {
        Iterator<Relocation> relocations = currentProgram.getRelocationTable().getRelocations();
        while (relocations.hasNext()) {
            Relocation relocation = relocations.next();
            MemoryBlock block = getMemoryBlock(relocation.getAddress());
            if (relocation.getType() != R_X86_64_64 || block == null || !block.isLoaded()
                || block.isExecute() || TABLES.contains(block.getName())) {
                continue;
            }
            Address target = toAddr(getLong(relocation.getAddress()));
            boolean isCase = false;
            for (Reference reference : getReferencesTo(target)) {
                isCase |= reference.getReferenceType().isComputed() && reference.getReferenceType().isJump();
            }
            if (isCode(target) && !isCase) {
                startFunction(target);
            }
        }
    }

    /** A section and an offset; or an import's name and -1. */
    private JsonArray place(Address address) {
        MemoryBlock block = getMemoryBlock(address);
        JsonArray place = new JsonArray();
        boolean isImport = block.getName().equals(IMPORTS);
        place.add(isImport ? String.valueOf(getSymbolAt(address)) : block.getName());
        place.add(isImport ? -1 : address.subtract(block.getStart()));
        return place;
    }

    private JsonArray functions() {
        JsonArray found = new JsonArray();
        for (Function function : currentProgram.getFunctionManager().getFunctions(true)) {
            if (isCode(function.getEntryPoint())) {
                found.add(place(function.getEntryPoint()));
            }
        }
        return found;
    }

    /** Each is a pair of places: an instruction, and where it leads. */
    private void describeReferences(JsonObject result) {
        JsonArray branches = new JsonArray();
        JsonArray cases = new JsonArray();
        for (Instruction instruction : instructions()) {
            boolean computed = instruction.getFlowType().isComputed();
            Address[] targets = computed ? instruction.getFlows() : instruction.getDefaultFlows();
            for (Address target : targets) {
                boolean wanted = !computed || (instruction.getFlowType().isJump() && isCode(target));
                if (wanted && getMemoryBlock(target) != null) {
                    JsonArray pair = new JsonArray();
                    pair.add(place(instruction.getAddress()));
                    pair.add(place(target));
                    (computed ? cases : branches).add(pair);
                }
            }
        }
        result.add("branches", branches);
        result.add("cases", cases);
    }
}
