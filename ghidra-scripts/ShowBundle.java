// SPDX-License-Identifier: MIT
// Marks a bundle's gates and rewrites in the open program, with bookmarks and comments.
// Open one of the bundle's modules, the vendor's own, or what `kofferdam symbols --elf` writes.
// @category Kofferdam

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import ghidra.app.script.GhidraScript;
import ghidra.program.model.address.Address;
import ghidra.program.model.listing.BookmarkType;
import ghidra.program.model.mem.MemoryBlock;
import ghidra.program.model.symbol.Symbol;
import java.io.File;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.List;

public class ShowBundle extends GhidraScript {
    private static final int FORMAT = 1;
    private int marked;
    private int missed;

    @Override
    protected void run() throws Exception {
        File bundle = askDirectory("The bundle's folder", "Show");
        String name = moduleName();
        JsonArray rewrites = read(bundle, "rewrites.json").getAsJsonObject("rewrites").getAsJsonArray(name);
        if (rewrites == null) {
            throw new IllegalArgumentException("the bundle does not isolate this module");
        }
        for (JsonElement module : read(bundle, "sgt.json").getAsJsonArray("modules")) {
            if (module.getAsJsonObject().get("name").getAsString().equals(name)) {
                showEntries(module.getAsJsonObject().getAsJsonArray("entries"));
            }
        }
        for (JsonElement rewrite : rewrites) {
            showRewrite(rewrite.getAsJsonObject());
        }
        println(String.format("Kofferdam: %d places marked, %d not found", marked, missed));
    }

    private JsonObject read(File bundle, String file) throws Exception {
        JsonObject document = JsonParser.parseString(Files.readString(new File(bundle, file).toPath())).getAsJsonObject();
        if (document.get("format").getAsInt() != FORMAT) {
            throw new IllegalArgumentException(file + " has a format that this script does not read");
        }
        return document;
    }

    private String moduleName() throws Exception {
        MemoryBlock info = getMemoryBlock(".modinfo");
        byte[] bytes = info == null ? new byte[0] : getBytes(info.getStart(), (int) info.getSize());
        for (String item : new String(bytes, StandardCharsets.ISO_8859_1).split("\0")) {
            if (item.startsWith("name=")) {
                return item.substring("name=".length()).replace('-', '_');
            }
        }
        return "vmlinux";
    }

    private void showEntries(JsonArray entries) {
        for (JsonElement element : entries) {
            JsonObject entry = element.getAsJsonObject();
            String rights = entry.get("switches").getAsBoolean() ? "its compartment's" : "its caller's";
            mark(entry.get("function").getAsString() + "+0x0", "entry",
                "Entered as " + entry.get("ways") + ", with " + rights + " rights");
        }
    }

    private void showRewrite(JsonObject rewrite) {
        List<String> parts = new ArrayList<>();
        for (String part : List.of("before", "after", "stub")) {
            List<String> instructions = new ArrayList<>();
            rewrite.getAsJsonArray(part).forEach(line -> instructions.add(line.getAsJsonArray().get(1).getAsString()));
            if (!instructions.isEmpty()) {
                parts.add(part + ": " + String.join("; ", instructions));
            }
        }
        for (JsonElement place : rewrite.getAsJsonArray("places")) {
            mark(place.getAsString(), rewrite.get("tactic").getAsString(), String.join("\n", parts));
        }
    }

    /** NAME+OFFSET. A name that several symbols have says nothing of which is meant. */
    private Address addressOf(String place) {
        int plus = place.lastIndexOf('+');
        String name = place.substring(0, plus);
        List<Symbol> symbols = new ArrayList<>();
        currentProgram.getSymbolTable().getSymbols(name).forEach(symbols::add);
        symbols.removeIf(symbol -> !symbol.getAddress().isMemoryAddress());
        MemoryBlock section = getMemoryBlock(name);
        Address start = symbols.size() == 1 ? symbols.get(0).getAddress() : section == null ? null : section.getStart();
        return start == null ? null : start.add(Long.decode(place.substring(plus + 1)));
    }

    private void mark(String place, String kind, String text) {
        Address address = addressOf(place);
        if (address == null) {
            missed++;
            return;
        }
        // Ghidra would take {@...} in a comment for a link, and the names are a vendor's.
        String plain = text.replace("{@", "{ @");
        currentProgram.getBookmarkManager().setBookmark(address, BookmarkType.NOTE, "Kofferdam " + kind, plain);
        if (kind.equals("entry")) {
            setPlateComment(address, plain);
        } else {
            setPreComment(address, kind + "\n" + plain);
        }
        marked++;
    }
}
