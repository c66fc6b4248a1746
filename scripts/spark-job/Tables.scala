package org.apache.spark.spillbench

import com.fasterxml.jackson.databind.JsonNode
import org.apache.spark.spillbench.Json._
import org.apache.spark.sql.{Column, DataFrame, SparkSession}
import org.apache.spark.sql.functions._
import org.apache.spark.sql.types._

/** The generated tables: the rows of `scenario::Table`, as Spark expressions over `range`. */
object Tables {
  private val FirstEpochDay = java.time.LocalDate.of(2020, 1, 1).toEpochDay

  def generateTable(spark: SparkSession, table: JsonNode, isFilteredByValue: Boolean = false): DataFrame = {
    val columns = getOptional(table, "columns").fold(buildDefaultColumns(table, isFilteredByValue)) { columns =>
      getElements(columns).map(column => buildDeclaredColumn(column).as(column.get("name").asText))
    }
    spark.range(0, table.get("rows").asLong, 1, table.get("partitions").asInt).select(columns: _*)
  }

  /** The columns `key`, `value` and `payload`. */
  private def buildDefaultColumns(table: JsonNode, isFilteredByValue: Boolean): List[Column] = {
    def getLong(field: String): Long = table.get(field).asLong
    def hashRowId(streamIndex: Int): Column = xxhash64(col("id"), lit(getLong("seed") * 1000 + streamIndex))

    val isUnique = table.get("unique_keys").asBoolean
    val numericKey = addNulls(table, hashRowId, sampleOrdinal(table, hashRowId, getLong("keys"), isUnique))
    val key = table.get("key_type").asText match {
      case "long" => numericKey
      case "string" => concat(lit("key-"), numericKey.cast("string"))
    }

    val payloadBytes = getLong("payload_bytes")
    val randomBytes = getLong("payload_random_bytes").toInt
    val hexChunks = buildHexChunks(randomBytes, chunkIndex => hashRowId(4 + chunkIndex))
    val fullPayload = concat(hexChunks :+ repeat(lit("."), (payloadBytes - randomBytes).toInt): _*)
    val minPayloadBytes = getLong("min_payload_bytes")
    val payload =
      if (minPayloadBytes == payloadBytes) fullPayload
      else fullPayload.substr(lit(1), sampleLength(hashRowId(-1), minPayloadBytes, payloadBytes))

    // With unique keys, Spark would infer that `value` is a function of `key`, and push a filter on `value`
    // to the other side of a join. That is impossible for a stored table, so add an opaque 0 to prevent it.
    val sampledValue = pmod(hashRowId(2), lit(1000L))
    val value = if (isFilteredByValue && isUnique) sampledValue + spark_partition_id() * 0 else sampledValue
    List(key.as("key"), value.as("value"), payload.as("payload"))
  }

  /** The values of a `scenario::GeneratedColumn`. */
  private def buildDeclaredColumn(column: JsonNode): Column = {
    def getLong(field: String): Long = column.get(field).asLong
    def hashRowId(itemIndex: Column*)(streamIndex: Int): Column =
      xxhash64(col("id") +: lit(getLong("stream") + streamIndex) +: itemIndex: _*)
    def buildScalar(dataType: DataType, itemIndex: Column*): Column = {
      val ordinal = sampleOrdinal(column, hashRowId(itemIndex: _*), getLong("distinct"), column.get("unique").asBoolean)
      convertOrdinal(ordinal, dataType, column)
    }

    val value = DataType.fromDDL(column.get("data_type").asText) match {
      case ArrayType(itemType, _) =>
        val items = array((0L until getLong("items")).map(index => buildScalar(itemType, lit(index))): _*)
        slice(items, lit(1), sampleLength(hashRowId()(2), getLong("min_items"), getLong("items")))
      case scalarType => buildScalar(scalarType)
    }
    addNulls(column, hashRowId(), value)
  }

  private def convertOrdinal(ordinal: Column, dataType: DataType, column: JsonNode): Column = dataType match {
    case LongType => ordinal
    case IntegerType => ordinal.cast(dataType)
    case BooleanType => ordinal === 1L
    case DoubleType => ordinal.cast(dataType) / 100.0
    case DateType => date_from_unix_date((ordinal + FirstEpochDay).cast("int"))
    case TimestampType => timestamp_seconds(ordinal + FirstEpochDay * 86400)
    case decimal: DecimalType =>
      val unit = java.math.BigDecimal.valueOf(1, decimal.scale)
      (ordinal.cast(DecimalType(decimal.precision.min(19), 0)) * lit(unit)).cast(decimal)
    case StringType =>
      val maxBytes = column.get("bytes").asInt
      val hexChunks = buildHexChunks(column.get("random_bytes").asInt, index => xxhash64(ordinal, lit(index.toLong)))
      val length = sampleLength(xxhash64(ordinal, lit(-1L)), column.get("min_bytes").asLong, maxBytes)
      concat(hex(ordinal) +: lit("-") +: hexChunks :+ lit("." * maxBytes): _*).substr(lit(1), length)
  }

  /** `definition` is a table or a column, with `zipf` and `hot_share`. */
  private def sampleOrdinal(definition: JsonNode, hash: Int => Column, distinctCount: Long, isUnique: Boolean): Column = {
    val ordinal = if (isUnique) col("id") else sampleKey(hash(0), distinctCount, definition.get("zipf").asDouble)
    replaceFraction(definition.get("hot_share"), hash(1), lit(0L), ordinal)
  }

  private def addNulls(definition: JsonNode, hash: Int => Column, value: Column): Column =
    replaceFraction(definition.get("null_share"), hash(3), lit(null), value)

  private def replaceFraction(fraction: JsonNode, hash: Column, replacement: Column, value: Column): Column = {
    val perMillion = Math.rint(fraction.asDouble * 1e6).toLong
    if (perMillion == 0) value else Queries.buildIf(pmod(hash, lit(1000000L)) < perMillion, replacement, value)
  }

  private def sampleLength(hash: Column, minLength: Long, maxLength: Long): Column =
    if (minLength == maxLength) lit(maxLength.toInt)
    else (pmod(hash, lit(maxLength - minLength + 1)) + minLength).cast("int")

  /** Strings of `byteCount` hex digits in total, 16 from each hash. */
  private def buildHexChunks(byteCount: Int, hashChunk: Int => Column): Seq[Column] =
    (0 until byteCount by 16).map { offset =>
      val hexChunk = hex(hashChunk(offset / 16).bitwiseOR(Long.MinValue))
      if (byteCount - offset < 16) substring(hexChunk, 1, byteCount - offset) else hexChunk
    }

  /** Saves the table with one file per bucket, and returns a scan of it. */
  def saveBucketedTable(spark: SparkSession, table: JsonNode, name: String): DataFrame = {
    val bucketCount = table.get("buckets").asInt
    val rows = generateTable(spark, table).repartition(bucketCount, col("key"))
    rows.write.format("parquet").bucketBy(bucketCount, "key").saveAsTable(name)
    spark.table(name)
  }

  private def sampleKey(hash: Column, keyCount: Long, zipfExponent: Double): Column =
    if (zipfExponent == 0) pmod(hash, lit(keyCount))
    else {
      val uniformSample = shiftrightunsigned(hash, 11).cast("double") / (1L << 53).toDouble
      val upperBound = lit((keyCount + 1).toDouble)
      val rank =
        if (zipfExponent == 1) pow(upperBound, uniformSample)
        else pow((pow(upperBound, 1 - zipfExponent) - 1.0) * uniformSample + 1.0, 1 / (1 - zipfExponent))
      least(floor(rank), lit(keyCount)) - 1
    }
}
