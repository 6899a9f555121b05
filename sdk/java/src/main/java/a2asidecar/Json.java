package a2asidecar;

import java.math.BigDecimal;
import java.math.BigInteger;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** JSON, which the standard library lacks. What cannot be read or written is an IllegalArgumentException. */
final class Json {
    private static final int MAX_DEPTH = 512;
    /** The time to convert a number grows with the square of its length. This is Python's limit too. */
    private static final int MAX_DIGITS = 4300;
    private static final Pattern NUMBER = Pattern.compile("-?(?:0|[1-9]\\d*+)(\\.\\d++)?([eE][+-]?\\d++)?");
    private static final String ESCAPES = "\"\\/bfnrt";
    private static final String ESCAPED = "\"\\/\b\f\n\r\t";

    private final String text;
    private int at;

    private Json(String text) {
        this.text = text;
    }

    static Object parse(String text) {
        var json = new Json(text);
        Object value = json.value(0);
        json.skipSpace();
        json.check(json.at == text.length(), "the end");
        return value;
    }

    /** The members of a parsed object, and none for any other value. */
    @SuppressWarnings("unchecked")
    static Map<String, Object> members(Object value) {
        return value instanceof Map ? (Map<String, Object>) value : Map.of();
    }

    private Object value(int depth) {
        check(depth <= MAX_DEPTH, "at most " + MAX_DEPTH + " levels");
        if (take("{")) return object(depth);
        if (take("[")) return array(depth);
        if (take("\"")) return string();
        if (take("true")) return true;
        if (take("false")) return false;
        if (take("null")) return null;
        return number();
    }

    private Map<String, Object> object(int depth) {
        var members = new LinkedHashMap<String, Object>();
        if (take("}")) return members;
        do {
            check(take("\""), "a key");
            String key = string();
            check(take(":"), "a colon");
            members.put(key, value(depth + 1));
        } while (take(","));
        check(take("}"), "a comma or }");
        return members;
    }

    private List<Object> array(int depth) {
        var items = new ArrayList<Object>();
        if (take("]")) return items;
        do {
            items.add(value(depth + 1));
        } while (take(","));
        check(take("]"), "a comma or ]");
        return items;
    }

    private String string() {
        var string = new StringBuilder();
        for (char c = next(); c != '"'; c = next()) {
            if (c != '\\') {
                string.append(c);
            } else if ((c = next()) == 'u') {
                string.append((char) HexFormat.fromHexDigits(new String(new char[] {next(), next(), next(), next()})));
            } else {
                check(ESCAPES.indexOf(c) >= 0, "an escape");
                string.append(ESCAPED.charAt(ESCAPES.indexOf(c)));
            }
        }
        return string.toString();
    }

    private Number number() {
        Matcher number = NUMBER.matcher(text).region(at, text.length());
        check(number.lookingAt(), "a value");
        check(number.end() - at <= MAX_DIGITS, "at most " + MAX_DIGITS + " digits");
        at = number.end();
        if (number.group(1) != null || number.group(2) != null) return new BigDecimal(number.group());
        var integer = new BigInteger(number.group());
        return integer.bitLength() < Long.SIZE ? Long.valueOf(integer.longValue()) : integer;
    }

    private char next() {
        check(at < text.length(), "the end of a string");
        return text.charAt(at++);
    }

    private boolean take(String token) {
        skipSpace();
        boolean isNext = text.startsWith(token, at);
        if (isNext) at += token.length();
        return isNext;
    }

    private void skipSpace() {
        while (at < text.length() && " \t\r\n".indexOf(text.charAt(at)) >= 0) at++;
    }

    private void check(boolean holds, String expected) {
        if (!holds) throw new IllegalArgumentException("expected " + expected + " at character " + at);
    }

    static String write(Object value) {
        var out = new StringBuilder();
        write(value, out, 0);
        return out.toString();
    }

    private static void write(Object value, StringBuilder out, int depth) {
        if (depth > MAX_DEPTH) throw new IllegalArgumentException("JSON has at most " + MAX_DEPTH + " levels");
        String separator = "";
        if (value == null || value instanceof Boolean) {
            out.append(value);
        } else if (value instanceof Number) {
            if (!NUMBER.matcher(value.toString()).matches()) throw new IllegalArgumentException("JSON has no " + value);
            out.append(value);
        } else if (value instanceof CharSequence string) {
            quote(string, out);
        } else if (value instanceof Map<?, ?> members) {
            out.append('{');
            for (var member : members.entrySet()) {
                quote(String.valueOf(member.getKey()), out.append(separator));
                write(member.getValue(), out.append(':'), depth + 1);
                separator = ",";
            }
            out.append('}');
        } else if (value instanceof Collection<?> items) {
            out.append('[');
            for (Object item : items) {
                write(item, out.append(separator), depth + 1);
                separator = ",";
            }
            out.append(']');
        } else {
            throw new IllegalArgumentException("a " + value.getClass().getName() + " is not JSON; use a Map or a List");
        }
    }

    private static void quote(CharSequence string, StringBuilder out) {
        out.append('"');
        string.codePoints().forEach(c -> {
            if (c == '"' || c == '\\') {
                out.append('\\').append((char) c);
            } else if (c < ' ' || Character.getType(c) == Character.SURROGATE) {
                out.append("\\u").append(HexFormat.of().toHexDigits((char) c));
            } else {
                out.appendCodePoint(c);
            }
        });
        out.append('"');
    }
}
