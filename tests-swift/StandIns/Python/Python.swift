import Foundation

/// Calls a method of `Host` in swift_host.py, which started this program: a line out, a line in.
public func python<Answer: Decodable>(_ method: String, _ arguments: any Encodable...) throws
    -> Answer
{
    let encoded = try arguments.map {
        String(decoding: try JSONEncoder().encode($0), as: UTF8.self)
    }
    let line = #"{"method": "\#(method)", "arguments": [\#(encoded.joined(separator: ","))]}"#
    let answer = lock.withLock {
        FileHandle.standardOutput.write(Data((line + "\n").utf8))
        return readLine() ?? ""
    }
    return try JSONDecoder().decode(Answer.self, from: Data(answer.utf8))
}

private let lock = NSLock()
